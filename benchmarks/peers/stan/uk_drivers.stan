data { int n; vector[n] y, x, w; }
parameters {
  positive_ordered[3] sigma;
  vector<lower=mean(y) - 3 * sd(y), upper=mean(y) + 3 * sd(y)>[n] mu;
  vector[2] beta;
  vector[11] first;
  vector[n - 11] z;
}
transformed parameters {
  vector[n] seasonal;
  seasonal[1:11] = first;
  for (t in 12:n) seasonal[t] = sigma[1] * z[t - 11] - sum(seasonal[t - 11:t - 1]);
}
model {
  sigma ~ student_t(4, 0, 1);
  z ~ std_normal();
  mu[2:] ~ normal(mu[:n - 1], sigma[2]);
  y ~ normal(mu + seasonal + beta[1] * x + beta[2] * w, sigma[3]);
}

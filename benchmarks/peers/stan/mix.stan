data { int N; vector[N] y; }
parameters { ordered[2] mu; vector<lower=0>[2] sigma; real<lower=0, upper=1> theta; }
model {
  vector[N] one = log(theta / sigma[1]) - 0.5 / square(sigma[1]) * square(y - mu[1]);
  vector[N] two = log((1 - theta) / sigma[2]) - 0.5 / square(sigma[2]) * square(y - mu[2]);
  mu ~ normal(0, 2);
  sigma ~ normal(0, 2);
  theta ~ beta(5, 5);
  target += sum(one) + sum(log1p_exp(two - one));
}

data { int M, T; array[M] int y; }
parameters {
  real<lower=0, upper=1> omega, mean_p;
  real<lower=0, upper=5> sigma;
  vector<offset=logit(mean_p), multiplier=sigma>[M] eps;
}
model {
  eps ~ normal(logit(mean_p), sigma);
  for (i in 1:M) {
    real there = log(omega) + binomial_logit_lpmf(y[i] | T, eps[i]);
    target += y[i] > 0 ? there : log_sum_exp(there, log1m(omega));
  }
}

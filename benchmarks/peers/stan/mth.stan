data { int M, T; array[M, T] int y; }
parameters {
  real<lower=0, upper=1> omega;
  vector<lower=0, upper=1>[T] mean_p;
  real<lower=0, upper=5> sigma;
  vector<multiplier=sigma>[M] eps;
}
model {
  vector[T] by_time = logit(mean_p);
  eps ~ normal(0, sigma);
  for (i in 1:M) {
    real there = log(omega) + bernoulli_logit_lpmf(y[i] | by_time + eps[i]);
    target += sum(y[i]) > 0 ? there : log_sum_exp(there, log1m(omega));
  }
}

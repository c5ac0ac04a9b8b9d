data { int n; array[n] int C; vector[n] year; }
parameters {
  real<lower=-20, upper=20> alpha;
  vector<lower=-10, upper=10>[3] beta;
  real<lower=0, upper=5> sigma;
  vector<multiplier=sigma>[n] eps;
}
model {
  eps ~ normal(0, sigma);
  C ~ poisson_log(alpha + beta[1] * year + beta[2] * year ^ 2 + beta[3] * year ^ 3 + eps);
}

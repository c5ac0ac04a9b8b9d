data {
  int N, n_age, n_edu, n_age_edu, n_state, n_region_full;
  array[N] int age, edu, age_edu, state, region_full, y;
  matrix[N, 5] X;
}
parameters {
  vector[5] beta;
  real<lower=0, upper=100> sigma_a, sigma_b, sigma_c, sigma_d, sigma_e;
  vector<multiplier=sigma_a>[n_age] a;
  vector<multiplier=sigma_b>[n_edu] b;
  vector<multiplier=sigma_c>[n_age_edu] c;
  vector<multiplier=sigma_d>[n_state] d;
  vector<multiplier=sigma_e>[n_region_full] e;
}
model {
  beta ~ normal(0, 100);
  a ~ normal(0, sigma_a);
  b ~ normal(0, sigma_b);
  c ~ normal(0, sigma_c);
  d ~ normal(0, sigma_d);
  e ~ normal(0, sigma_e);
  y ~ bernoulli_logit_glm(X, a[age] + b[edu] + c[age_edu] + d[state] + e[region_full], beta);
}

data {
  int N, Ks, Ks_sigma, knots_1, knots_sigma_1;
  vector[N] Y;
  matrix[N, Ks] Xs;
  matrix[N, Ks_sigma] Xs_sigma;
  matrix[N, knots_1] Zs_1_1;
  matrix[N, knots_sigma_1] Zs_sigma_1_1;
}
parameters {
  real Intercept, Intercept_sigma;
  real<lower=0> sds, sds_sigma;
  vector[Ks] bs;
  vector[Ks_sigma] bs_sigma;
  vector[knots_1] s;
  vector<multiplier=sds_sigma>[knots_sigma_1] s_sigma;
}
model {
  Intercept ~ student_t(3, -13, 36);
  Intercept_sigma ~ student_t(3, 0, 10);
  [sds, sds_sigma] ~ student_t(3, 0, 36);
  s ~ normal(0, sds);
  s_sigma ~ normal(0, sds_sigma);
  Y ~ normal(Intercept + Xs * bs + Zs_1_1 * s, exp(Intercept_sigma + Xs_sigma * bs_sigma + Zs_sigma_1_1 * s_sigma));
}

functions {
  vector spread(real amplitude, real len, matrix frequency) {
    return amplitude * sqrt(sqrt(2 * pi()) * len) * exp(-0.25 * square(len * frequency[, 1]));
  }
}
data {
  int N, NBgp_1, NBgp_sigma_1;
  vector[N] Y;
  matrix[N, NBgp_1] Xgp_1;
  matrix[N, NBgp_sigma_1] Xgp_sigma_1;
  matrix[NBgp_1, 1] slambda_1;
  matrix[NBgp_sigma_1, 1] slambda_sigma_1;
}
parameters {
  real Intercept, Intercept_sigma;
  real<lower=0> sdgp, sdgp_sigma, lscale, lscale_sigma;
  vector[NBgp_1] z;
  vector[NBgp_sigma_1] z_sigma;
}
transformed parameters {
  vector[NBgp_1] w = spread(sdgp, lscale, slambda_1) .* z;
  vector[NBgp_sigma_1] w_sigma = spread(sdgp_sigma, lscale_sigma, slambda_sigma_1) .* z_sigma;
}
model {
  Intercept ~ student_t(3, -13, 36);
  Intercept_sigma ~ student_t(3, 0, 10);
  [sdgp, sdgp_sigma] ~ student_t(3, 0, 36);
  [lscale, lscale_sigma] ~ inv_gamma(1.124909, 0.0177);
  append_row(z, z_sigma) ~ std_normal();
  Y ~ normal(Intercept + Xgp_1 * w, exp(Intercept_sigma + Xgp_sigma_1 * w_sigma));
}

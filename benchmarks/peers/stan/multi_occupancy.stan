data { int J, K, n, S; array[n, J] int X; }
parameters {
  real alpha, beta;
  real<lower=0, upper=1> Omega;
  vector<lower=0>[2] sigma_uv;
  cholesky_factor_corr[2] L_uv;
  matrix[2, S] z;
}
transformed parameters { matrix[S, 2] uv = (diag_pre_multiply(sigma_uv, L_uv) * z)'; }
model {
  [alpha, beta] ~ cauchy(0, 2.5);
  Omega ~ beta(2, 2);
  sigma_uv ~ cauchy(0, 2.5);
  L_uv ~ lkj_corr_cholesky(2);
  to_vector(z) ~ std_normal();
  for (i in 1:S) {
    real present = log_inv_logit(alpha + uv[i, 1]);
    real unseen = log_sum_exp(present + K * log1m_inv_logit(beta + uv[i, 2]), log1m_inv_logit(alpha + uv[i, 1]));
    if (i > n) target += log_mix(Omega, J * unseen, 0);
    else {
      target += log(Omega);
      for (j in 1:J) target += X[i, j] > 0 ? present + binomial_logit_lupmf(X[i, j] | K, beta + uv[i, 2]) : unseen;
    }
  }
}

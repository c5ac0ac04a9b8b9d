data { int I, J, N; array[N] int ii, jj, y; }
parameters { vector[2] mu; vector<lower=0>[2] tau; cholesky_factor_corr[2] L_Omega; array[I] vector[2] xi; vector[J] theta; }
model {
  mu ~ normal(0, [1, 5]);
  tau ~ exponential(0.1);
  L_Omega ~ lkj_corr_cholesky(4);
  xi ~ multi_normal_cholesky(mu, diag_pre_multiply(tau, L_Omega));
  theta ~ std_normal();
  y ~ bernoulli_logit(exp(to_vector(xi[, 1]))[ii] .* (theta[jj] - to_vector(xi[, 2])[ii]));
}

data { int n, d; array[n] int y; matrix[n, d] x; real scale_icept, scale_global, nu_global, nu_local, slab_scale, slab_df; }
parameters { real beta0; real<lower=0> tau, caux; vector<lower=0>[d] local; vector[d] z; }
transformed parameters { vector[d] beta = tau * z .* local .* inv_sqrt(1 + square(tau / slab_scale) / caux * square(local)); }
model {
  beta0 ~ normal(0, scale_icept);
  tau ~ student_t(nu_global, 0, 2 * scale_global);
  local ~ student_t(nu_local, 0, 1);
  caux ~ inv_gamma(slab_df / 2, slab_df / 2);
  z ~ std_normal();
  y ~ bernoulli_logit_glm(x, beta0, beta);
}

data { int J; int N; array[N] int county_idx; vector[N] floor_measure; vector[N] log_radon; }
transformed data { matrix[N, 1] X = to_matrix(floor_measure); }
parameters { real<lower=0> sigma_y; real<lower=0> sigma_alpha; real mu_alpha; real beta; vector[J] z; }
transformed parameters { vector[J] alpha = mu_alpha + sigma_alpha * z; }
model {
  sigma_y ~ std_normal();
  sigma_alpha ~ std_normal();
  mu_alpha ~ normal(0, 10);
  beta ~ normal(0, 10);
  z ~ std_normal();
  log_radon ~ normal_id_glm(X, alpha[county_idx], [beta]', sigma_y);
}

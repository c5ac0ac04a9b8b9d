data { int N, N_edges; array[N_edges] int node1, node2; array[N] int y; vector[N] E; real scaling_factor; }
transformed data { vector[N] log_E = log(E); }
parameters { real beta0; real<lower=0> sigma; real<lower=0, upper=1> rho; vector[N] theta; sum_to_zero_vector[N] shape; real level; }
transformed parameters { vector[N] phi = shape + level / 1000; }
model {
  [beta0, sigma, level] ~ std_normal();
  rho ~ beta(0.5, 0.5);
  theta ~ std_normal();
  target += -0.5 * dot_self(shape[node1] - shape[node2]);
  y ~ poisson_log(log_E + beta0 + sigma * sqrt(rho / scaling_factor) * phi + sigma * sqrt(1 - rho) * theta);
}

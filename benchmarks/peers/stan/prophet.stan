data { int T, K, S; vector[T] t, y; matrix[T, K] X; matrix[T, S] hinges; vector[K] sigmas, s_a, s_m; real tau; }
parameters { real k, m; vector[S] delta; vector[K] beta; real<lower=0> sigma; }
model {
  [k, m] ~ normal(0, 5);
  delta ~ double_exponential(0, tau);
  beta ~ normal(0, sigmas);
  sigma ~ normal(0, 0.5);
  y ~ normal((m + k * t + hinges * delta) .* (1 + X * (beta .* s_m)) + X * (beta .* s_a), sigma);
}

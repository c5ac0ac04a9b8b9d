data { int T, K; vector[T] y; }
parameters { simplex[K] pi1; array[K] simplex[K] A; ordered[K] mu; vector<lower=0>[K] sigma; }
model {
  matrix[K, K] moves;
  matrix[K, T - 1] emitted;
  for (k in 1:K) {
    moves[k] = A[k]';
    emitted[k] = -0.5 * square((y[2:]' - mu[k]) / sigma[k]) - log(sigma[k]);
  }
  y[1] ~ normal(mu, sigma);
  target += hmm_marginal(emitted, moves, moves' * pi1);
}

data { int N, M; real L; vector[N] x, y; }
transformed data {
  vector[M] frequency = linspaced_vector(M, 1, M) * pi() / (2 * L);
  matrix[N, M] basis = sin((x + L) * frequency') / sqrt(L);
}
parameters { real<lower=0> amplitude, length, sigma; vector[M] z; }
transformed parameters {
  vector[M] weights = amplitude * sqrt(16.0 / 3 * (5 / length^2)^2.5) * z ./ pow(5 / length^2 + square(frequency), 1.5);
}
model {
  [amplitude, sigma] ~ std_normal();
  length ~ inv_gamma(5, 1);
  z ~ std_normal();
  y ~ normal_id_glm(basis, 0, weights, sigma);
}
generated quantities { vector[N] f = basis * weights; }

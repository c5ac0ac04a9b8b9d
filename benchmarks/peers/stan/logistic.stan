data { int N, K; matrix[N, K] X; array[N] int y; }
parameters { real alpha; vector[K] beta; }
model {
  alpha ~ normal(0, 2);
  beta ~ std_normal();
  y ~ bernoulli_logit_glm(X, alpha, beta);
}

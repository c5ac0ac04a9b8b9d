data { int K; int T; vector[T] y; matrix[T - K, K] X; }
transformed data { vector[T - K] later = y[K + 1:]; }
parameters { real alpha; vector[K] beta; real<lower=0> sigma; }
model {
  alpha ~ normal(0, 10);
  beta ~ normal(0, 10);
  sigma ~ cauchy(0, 2.5);
  later ~ normal_id_glm(X, alpha, beta, sigma);
}

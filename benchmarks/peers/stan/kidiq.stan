data { int N; matrix[N, 4] X; vector[N] kid_score; }
parameters { vector[4] beta; real<lower=0> sigma; }
model {
  sigma ~ cauchy(0, 2.5);
  kid_score ~ normal_id_glm(X, 0, beta, sigma);
}

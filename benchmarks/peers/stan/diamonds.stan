data { int N; int K; vector[N] Y; matrix[N, K - 1] Xc; }
parameters { vector[K - 1] b; real Intercept; real<lower=0> sigma; }
model {
  b ~ std_normal();
  Intercept ~ student_t(3, 8, 10);
  sigma ~ student_t(3, 0, 10);
  Y ~ normal_id_glm(Xc, Intercept, b, sigma);
}

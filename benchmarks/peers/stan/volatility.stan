data { int N; vector[N] y; }
parameters { real mu; real<lower=-1, upper=1> phi; real<lower=0> sigma; vector[N] z; }
transformed parameters {
  vector[N] h = sigma * z;
  for (t in 2:N) h[t] += phi * h[t - 1];
}
model {
  mu ~ normal(0, 5);
  sigma ~ std_normal();
  z ~ std_normal();
  y ~ normal(0, exp((mu + h) / 2));
}

data {
  int N, n_carrier, n_origin, n_hour, n_month;
  array[N] int carrier, origin, hour, month;
  vector[N] distance, delay;
}
transformed data { matrix[N, 1] X = to_matrix(distance); }
parameters {
  real mu, slope;
  real<lower=0> sd_carrier, sd_origin, sd_hour, sd_month, sigma;
  vector[n_carrier] by_carrier;
  vector[n_origin] by_origin;
  vector[n_hour] by_hour;
  vector[n_month] by_month;
}
model {
  mu ~ normal(0, 2);
  [sd_carrier, sd_origin, sd_hour, sd_month] ~ std_normal();
  by_carrier ~ normal(0, sd_carrier);
  by_origin ~ normal(0, sd_origin);
  by_hour ~ normal(0, sd_hour);
  by_month ~ normal(0, sd_month);
  slope ~ std_normal();
  sigma ~ normal(0, 2);
  delay ~ normal_id_glm(X, by_carrier[carrier] + (mu + by_origin)[origin] + by_hour[hour] + by_month[month], [slope]', sigma);
}

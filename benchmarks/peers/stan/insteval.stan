data { int N, n_student, n_lecturer, n_department; array[N] int student, lecturer, department; vector[N] y; }
parameters {
  real mu;
  real<lower=0> sd_student, sd_lecturer, sd_department, sigma;
  vector<multiplier=sd_student>[n_student] by_student;
  vector<multiplier=sd_lecturer>[n_lecturer] by_lecturer;
  vector<multiplier=sd_department>[n_department] by_department;
}
model {
  mu ~ normal(3, 2);
  [sd_student, sd_lecturer, sd_department] ~ std_normal();
  sigma ~ normal(0, 2);
  by_student ~ normal(0, sd_student);
  by_lecturer ~ normal(0, sd_lecturer);
  by_department ~ normal(0, sd_department);
  y ~ normal(by_student[student] + by_lecturer[lecturer] + (mu + by_department)[department], sigma);
}

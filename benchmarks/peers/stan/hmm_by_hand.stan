data { int N; row_vector[N] y; }
parameters { simplex[2] theta1; simplex[2] theta2; positive_ordered[2] mu; }
model {
  matrix[2, N] emitted = exp(-0.5 * square(append_row(y - mu[1], y - mu[2])));
  matrix[2, 2] transition = append_col(theta1, theta2);
  vector[2] predicted = [0.5, 0.5]';
  mu ~ normal([3, 10]', 1);
  for (n in 1:N) {
    vector[2] joint = predicted .* emitted[:, n];
    real evidence = sum(joint);
    target += log(evidence);
    predicted = transition * (joint / evidence);
  }
}

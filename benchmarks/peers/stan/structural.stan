data { int n; vector[n] y, x, w; matrix[12, 12] moves; vector[12] loading; }
parameters { positive_ordered[3] sigma; vector[2] beta; }
model {
  vector[12] steps = append_row([sigma[2], sigma[1]]', rep_vector(0, 10));
  sigma ~ student_t(4, 0, 1);
  to_matrix((y - beta[1] * x - beta[2] * w)') ~ gaussian_dlm_obs(
    to_matrix(loading), moves, [square(sigma[3])]', diag_matrix(square(steps)), rep_vector(0, 12), 100 * identity_matrix(12));
}

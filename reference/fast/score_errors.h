// The model of a score's error.
#pragma once

namespace attncheck::reference::fast {

// With A = scale·Σ|q·k|, Q = scale²·Σ(q·k)², r the raw score, t the capped one, s the final one
// and m the row's maximum, the raw score's error is at most
//   E = per_size·A + per_key_size·Σ|k| + stored·3|r|
// The softcap passes on a share c ≤ 4·exp(−2(|r| − E)/softcap) of it, so a score's error is at most
//   δ = c·E + plain·(|r|+|s|+|m|+base) + stored·(|s|+|s−t|+|s−m|) + tanh·|t| + exp
// and its variance is
//   c²·(per_square·Q + per_peak·max(Q, r²) + stored_variance·2r²)
//       + plain_variance·(r²+s²+m²+base²) + stored_variance·(s²+(s−m)²) + tanh_variance·t²
//       + exp_variance
struct ScoreErrors {
  double per_size;
  double per_key_size;
  double plain;
  double stored;
  double tanh;
  double exp;
  double per_square;
  double per_peak;
  double plain_variance;
  double stored_variance;
  double tanh_variance;
  double exp_variance;
};

}  // namespace attncheck::reference::fast

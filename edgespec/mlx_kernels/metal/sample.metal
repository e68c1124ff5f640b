// The body of the sampler; plain.py says what it means. One group of 256 threads takes each row.
//
// The first pass over the row finds its best tokens. In the second, each thread lists those of its columns that may
// pass the filters. Top-k, top-p and the draw then read only these shortlists, which have room for the whole row.

threadgroup uint slots[2 * ES_SIMD_GROUPS];
threadgroup atomic_uint bins[2 * ES_THREADS];
EsGroup group = {thread_position_in_threadgroup.x, slots, bins};
uint row = threadgroup_position_in_grid.x;
uint columns = uint(logits_shape[1]);
ulong start = ulong(row) * columns;
const device T* values = logits + start;

const device uint* settings = table + row * 8;
float temperature = as_type<float>(uint(settings[0]));
float log_min_p = as_type<float>(uint(settings[2]));
uint top_k = settings[3];
uint width = settings[4];
uint options = settings[5];
float top_p = (options & ES_TOP_P) != 0 ? metal::max(float(top_ps[row]), 0.0f) : as_type<float>(uint(settings[1]));
int probe = (options & ES_PROBES) != 0 ? int(probes[row]) : -1;
bool mapped = (options & ES_IDS) != 0;

EsPick own_best = {-INFINITY, ES_LAST_COLUMN};
EsPick own_second = own_best;
for (uint column = group.member; column < width; column += ES_THREADS) {
  float logit = float(values[column]);
  EsPick pick = {metal::isnan(logit) ? INFINITY : logit, column};
  if (pick.value > own_best.value) {
    own_second = own_best;
    own_best = pick;
  } else if (pick.value > own_second.value) {
    own_second = pick;
  }
}
EsPick first = es_best(group, own_best);
EsPick runner_up = {-INFINITY, ES_LAST_COLUMN};
if ((options & ES_PROBES) != 0) runner_up = es_best(group, own_best.index == first.index ? own_second : own_best);
bool sound = !metal::isinf(first.value);
int failure = first.value > 0.0f ? ES_NOT_FINITE : ES_NO_TOKEN;
int best_token = !sound ? failure : mapped ? int(ids[first.index]) : int(first.index);

// These hold for a greedy row, whose only candidate is its best token.
EsShortlist<T> list = {values, shortlists, 0, first.value, temperature == 0.0f ? 1.0f : temperature};
ulong cut = es_rank(first.value, first.index);
int token = best_token;
bool probe_kept = sound && probe == best_token;
float chance = sound ? 1.0f : 0.0f;

if (sound && temperature == 0.0f && (options & ES_CONFIDENCE) != 0) {
  float mass = 0.0f;
  for (uint column = group.member; column < width; column += ES_THREADS) {
    mass += metal::precise::exp(float(values[column]) - first.value);
  }
  chance = 1.0f / es_sums(group, mass).total;
}

if (sound && temperature != 0.0f) {
  bool by_top_k = top_k < width;
  float least_logit = -INFINITY;
  float least_scaled = by_top_k ? -INFINITY : log_min_p;  // top-p needs the weight of all the top k
  if (by_top_k && top_k <= ES_THREADS) {
    // Every thread has a token as good as the worst thread's best.
    EsPick negated = {-own_best.value, 0};
    least_logit = -es_best(group, negated).value;
  } else if (!by_top_k && top_p < 1.0f) {
    // All tokens below this weigh less together than top-p leaves out.
    least_scaled = metal::max(least_scaled, metal::precise::log(0.99f * (1.0f - top_p) / float(width)));
  }

  list.columns = shortlists + start + metal::min(group.member, width);
  float own_mass = 0.0f;
  for (uint column = group.member; column < width; column += ES_THREADS) {
    float logit = float(values[column]);
    if (logit == -INFINITY || logit < least_logit) continue;
    float scaled = es_scaled(list, column);
    if (!by_top_k && top_p < 1.0f) own_mass += metal::precise::exp(scaled);
    if (scaled >= least_scaled) list.columns[ES_THREADS * list.count++] = column;
  }

  cut = 0;
  if (by_top_k) cut = es_cut(group, list, cut, float(top_k), false);
  if (top_p < 1.0f) {
    float mass = by_top_k ? es_mass(group, list, cut) : es_sums(group, own_mass).total;
    cut = es_cut(group, list, cut, top_p * mass * ES_UNIT_WEIGHT, true);
  }

  EsPick own_draw = {-INFINITY, ES_LAST_COLUMN};
  float kept_mass = 0.0f;
  float probe_hits = 0.0f;
  for (uint i = 0; i < list.count; i++) {
    uint column = list.columns[i * ES_THREADS];
    float scaled = es_scaled(list, column);
    if (scaled < log_min_p || es_rank(float(values[column]), column) < cut) continue;
    int id = mapped ? int(ids[column]) : int(column);
    EsPick draw = {scaled + es_gumbel(es_noise_bits(settings[6], settings[7], uint(id))), column};
    if (draw.value > own_draw.value) own_draw = draw;
    if (id == probe) probe_hits += 1.0f;
    kept_mass += metal::precise::exp(scaled);
  }
  uint drawn = es_best(group, own_draw).index;
  token = mapped ? int(ids[drawn]) : int(drawn);
  chance = metal::precise::exp(es_scaled(list, drawn)) / es_sums(group, kept_mass).total;
  if ((options & ES_PROBES) != 0) probe_kept = es_sums(group, probe_hits).total > 0.0f;
}

if ((options & ES_CANDIDATES) != 0) {
  for (uint column = group.member; column < columns; column += ES_THREADS) {
    float logit = float(values[column]);
    candidates[start + column] = sound && column < width && logit > -INFINITY && es_rank(logit, column) >= cut &&
                                 es_scaled(list, column) >= log_min_p;
  }
}

if (group.member == 0) {
  bool has_second = sound && runner_up.value > -INFINITY;
  tokens[row] = token;
  best[row] = best_token;
  confidence[row] = chance;
  second[row] = !has_second ? ES_NO_TOKEN : mapped ? int(ids[runner_up.index]) : int(runner_up.index);
  probed[row] = probe_kept ? 1 : 0;
}

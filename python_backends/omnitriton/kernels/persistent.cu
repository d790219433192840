// One pass of a code predictor, from a code's embedding to the next code's logits, for up to eight rows.
//
// Each of 128 blocks owns some rows of every matrix. One warp copies them into a ring in shared memory, and never waits
// for activations, so the card's memory is busy from start to end. Eight warps multiply, and one attends for one head
// of one row. There is no barrier across blocks: results go into `mail`, and readers poll until no word is EMPTY.
//
// persistent.py defines LAYERS, WIDTH, HEADS, KV_HEADS, INNER, VOCABULARY, PAGE, BLOCKS, ROWS, EPS, HEAD_EPS and
// SHARED_BYTES. A head is 128 wide. Every `word` of activations is two bfloat16 values.
using word = unsigned int;

constexpr word EMPTY = ~0u;  // a NaN that no arithmetic gives
constexpr int SPINS = 1 << 24;  // after which a wait traps, rather than hangs
constexpr int WARPS = 8;  // that multiply
constexpr int HEAD_WORDS = 64;

// A chunk of a matrix is TILE outputs by SLAB inputs. Its rows are padded, so that they lie in different banks.
constexpr int TILE = 8;
constexpr int SLAB = 1024;
constexpr int SLAB_BYTES = 2 * SLAB;
constexpr int PITCH = SLAB_BYTES + 64;
constexpr int SLOTS = 12;  // chunks in the ring
constexpr int IN_FLIGHT = 2;  // on their way there. More would delay the activations behind them
constexpr int PIECES = SLAB / WARPS / 32;  // of 16 bytes, that one thread holds of a chunk

constexpr int MIXED_WIDTH = HEADS * 128;
constexpr int QKV_WIDTH = MIXED_WIDTH + 2 * KV_HEADS * 128;
constexpr int QKV_TILES = QKV_WIDTH / BLOCKS / TILE;
constexpr int UP_TILES = 2 * INNER / BLOCKS / TILE;
constexpr int HEAD_TILES = VOCABULARY / BLOCKS / TILE;
constexpr int MIXED_SLABS = MIXED_WIDTH / SLAB;
constexpr int INNER_SLABS = INNER / SLAB;
static_assert(WIDTH == SLAB && WIDTH == BLOCKS * TILE && ROWS * HEADS == BLOCKS && ROWS == 8 && PAGE == 16);
static_assert(QKV_TILES <= UP_TILES && HEAD_TILES <= UP_TILES && UP_TILES <= WARPS);

// The rows' mail is interleaved in groups of words, so that a warp reads whole cache lines.
constexpr int GROUP_WORDS = 16;
__device__ constexpr int spread(int words) { return words / GROUP_WORDS * ROWS * GROUP_WORDS + words % GROUP_WORDS; }

// Where each result lies in one row's mail for one layer, in words before `spread`.
constexpr int QKV = 0;
constexpr int MIXED = QKV + QKV_WIDTH / 2;
constexpr int AFTER_ATTENTION = MIXED + MIXED_WIDTH / 2;
constexpr int GATED = AFTER_ATTENTION + WIDTH / 2;
constexpr int AFTER_MLP = GATED + INNER / 2;
constexpr int LAYER_WORDS = AFTER_MLP + WIDTH / 2;
constexpr int ROW_WORDS = LAYERS * LAYER_WORDS;

struct Layer {
  const char *qkv, *out, *up, *down;
  const uint2* gains;  // [query and key, 128]
  uint2* cache;  // [rows * PAGE, key and value, KV_HEADS, 128]
};

struct Arguments {
  Layer layers[LAYERS];
  const char* head;
  const word* table;
  const int* codes;
  const float4* rope;  // [the head's factors and its swapped halves', 128]
  float2* logits;
  word* mail;  // all EMPTY
  uint4* next_mail;  // which this pass empties
  long long code_stride, rows, position;
};

// A tile's sums over one warp's inputs, by row and output. The last of `wide` has each row's squares on its diagonal.
using Sums = float[WARPS][ROWS * TILE];

struct Shared {
  char ring[SLOTS][TILE][PITCH];
  Sums wide[UP_TILES + 1], narrow[1];  // products take them in turn, so one barrier each is enough
  unsigned long long full[SLOTS], empty[SLOTS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Cursor {
  int slot = 0, parity = 0;
  __device__ void advance() {
    if (++slot == SLOTS) {
      slot = 0;
      parity ^= 1;
    }
  }
};

__device__ word address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ float2 unpack(word pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

__device__ word pack(float first, float second) {
  word pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ void spin(int& spins) {
  if (++spins > SPINS) __trap();
}

__device__ void await(unsigned long long* barrier, int parity) {
  for (int done = 0, spins = 0; !done; spin(spins))
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address(barrier)), "r"(parity) : "memory");
}

__device__ void await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ void post(word* at, word pair) { asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(at), "r"(pair) : "memory"); }

__device__ void peek(uint4& v, const word* at) {
  asm volatile("ld.relaxed.gpu.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at) : "memory");
}

__device__ void peek(uint2& v, const word* at) {
  asm volatile("ld.relaxed.gpu.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(at) : "memory");
}

__device__ bool is_missing(const uint4& v) { return max(max(v.x, v.y), max(v.z, v.w)) == EMPTY; }
__device__ bool is_missing(const uint2& v) { return max(v.x, v.y) == EMPTY; }

// --- The warp that copies weights ---

// Each of its first TILE lanes copies one row of every chunk.
struct Copier {
  Shared& s;
  const int lane = threadIdx.x % 32;
  Cursor next, oldest;
  int in_flight = 0;

  __device__ void copy(const char* weights, int tiles, int slabs) {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    for (int chunk = 0; chunk < tiles * slabs; ++chunk) {
      const int row = (blockIdx.x * tiles + chunk / slabs) * TILE + lane;
      const word full = address(&s.full[next.slot]);
      await(&s.empty[next.slot], next.parity ^ 1);
      if (lane == 0)
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full), "n"(TILE * SLAB_BYTES) : "memory");
      __syncwarp((1 << TILE) - 1);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                   ::"r"(address(s.ring[next.slot][lane])), "l"(weights + (row * slabs + chunk % slabs) * SLAB_BYTES),
                   "n"(SLAB_BYTES), "r"(full), "l"(policy) : "memory");
      next.advance();
      if (++in_flight == IN_FLIGHT) {
        await(&s.full[oldest.slot], oldest.parity);
        oldest.advance();
        --in_flight;
      }
    }
  }
};

__device__ void copy_weights(const Arguments& a, Shared& s) {
  Copier copier{s};
  for (const Layer& layer : a.layers) {
    copier.copy(layer.qkv, QKV_TILES, 1);
    copier.copy(layer.out, 1, MIXED_SLABS);
    copier.copy(layer.up, UP_TILES, 1);
    copier.copy(layer.down, 1, INNER_SLABS);
  }
  copier.copy(a.head, HEAD_TILES, 1);
}

// --- The warps that multiply ---

// A warp takes 128 inputs of each slab. A lane holds, of every 32, eight of one output's weights and of one row's input.
// That is not the tensor core's order, but it is the same for both operands.
struct Multiplier {
  Shared& s;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int row = lane / 4;
  const int first_word = warp * 64 + lane % 4 * 4;
  bool live;  // its row is one of the batch's
  Cursor cursor;

  template <int CHUNKS> __device__ void take(uint4 (&weights)[CHUNKS][PIECES]) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      await(&s.full[cursor.slot], cursor.parity);
#pragma unroll
      for (int i = 0; i < PIECES; ++i)
        weights[chunk][i] = *(uint4*)((word*)s.ring[cursor.slot][row] + first_word + i * GROUP_WORDS);
      cursor.advance();
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // or the next copy may overtake these reads
    __syncwarp();
    const int slot = (cursor.slot + SLOTS - 1 - lane) % SLOTS;
    if (lane < CHUNKS) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&s.empty[slot])) : "memory");
  }

  // `stride` is in words, from one of the row's groups to the next.
  template <int SLABS> __device__ void receive(uint4 (&x)[SLABS][PIECES], const word* from, int stride) {
    from += warp * PIECES * stride + lane % 4 * 4;
    const word unread = live ? EMPTY : 0;
#pragma unroll
    for (int i = 0; i < SLABS * PIECES; ++i) x[i / PIECES][i % PIECES] = {unread, unread, unread, unread};
    int spins = 0;
    for (bool missing = live; missing; spin(spins)) {
      missing = false;
#pragma unroll
      for (int i = 0; i < SLABS * PIECES; ++i) {
        uint4& piece = x[i / PIECES][i % PIECES];
        if (is_missing(piece)) peek(piece, from + (i / PIECES * WARPS * PIECES + i % PIECES) * stride);
      }
#pragma unroll
      for (int i = 0; i < SLABS * PIECES; ++i) missing |= is_missing(x[i / PIECES][i % PIECES]);
    }
    __syncwarp();
  }

  // Adds the products of two tiles with all rows. `sum` is for outputs `row`, and for this lane's pair of rows.
  __device__ static void accumulate(float4& sum, const uint4& first, const uint4& second, const uint4& x) {
    auto mma = [&](word a0, word a1, word a2, word a3, word b0, word b1) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
    };
    mma(first.x, second.x, first.y, second.y, x.x, x.y);
    mma(first.z, second.z, first.w, second.w, x.z, x.w);
  }

  __device__ void share(Sums& sums, float first, float second) {
    sums[warp][lane % 4 * 2 * TILE + row] = first;
    sums[warp][(lane % 4 * 2 + 1) * TILE + row] = second;
  }

  __device__ static float2 total(const Sums& sums, int at) {
    float2 sum = {};
#pragma unroll
    for (int each = 0; each < WARPS; ++each) {
      const float2 part = *(const float2*)&sums[each][at];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
  }

  __device__ static void synchronize() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }

  // The product with the RMS norm of `x`. Warp `i` gets tile `i`: for its row, outputs 2 * (lane % 4) and the next.
  template <int TILES> __device__ float2 normalised(const uint4 (&weights)[TILES][PIECES], const uint4 (&x)[PIECES]) {
    static_assert(TILES % 2 == 0);
    float4 sums[TILES / 2] = {}, squares = {};
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
#pragma unroll
      for (int tile = 0; tile < TILES; tile += 2) accumulate(sums[tile / 2], weights[tile][i], weights[tile + 1][i], x[i]);
      accumulate(squares, x[i], {}, x[i]);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      share(s.wide[tile], sums[tile / 2].x, sums[tile / 2].y);
      share(s.wide[tile + 1], sums[tile / 2].z, sums[tile / 2].w);
    }
    share(s.wide[UP_TILES], squares.x, squares.y);
    synchronize();
    if (warp >= TILES) return {};
    const float2 diagonal = total(s.wide[UP_TILES], row * TILE + row / 2 * 2);
    const float scale = rsqrtf((row % 2 ? diagonal.y : diagonal.x) / WIDTH + EPS);
    const float2 sum = total(s.wide[warp], 2 * lane);
    return {sum.x * scale, sum.y * scale};
  }

  template <int TILES> __device__ float2 read(const word* from, int stride = spread(GROUP_WORDS)) {
    uint4 weights[TILES][PIECES], x[1][PIECES];
    take(weights);
    receive(x, from, stride);
    return normalised(weights, x[0]);
  }

  // Warp 0 adds the product to its part of the residual stream, and posts that.
  template <int SLABS> __device__ void add(float2& residual, const word* from, word* to) {
    uint4 weights[SLABS][PIECES], x[SLABS][PIECES];
    take(weights);
    receive(x, from, spread(GROUP_WORDS));
    float4 sums[PIECES] = {};
#pragma unroll
    for (int i = 0; i < SLABS * PIECES; ++i)
      accumulate(sums[i % PIECES], weights[i / PIECES][i % PIECES], {}, x[i / PIECES][i % PIECES]);
    share(s.narrow[0], sums[0].x + sums[1].x + sums[2].x + sums[3].x, sums[0].y + sums[1].y + sums[2].y + sums[3].y);
    synchronize();
    if (warp > 0 || !live) return;
    const float2 sum = total(s.narrow[0], 2 * lane);
    residual = {residual.x + sum.x, residual.y + sum.y};
    post(to + spread(pair_of(1)), pack(residual.x, residual.y));
  }

  // Which pair of a product's outputs this lane gets.
  __device__ int pair_of(int tiles) const { return (blockIdx.x * tiles + warp) * (TILE / 2) + lane % 4; }
};

__device__ void multiply(const Arguments& a, Shared& s) {
  Multiplier m{s};
  m.live = m.row < a.rows;
  await_earlier_kernels();
  asm volatile("griddepcontrol.launch_dependents;");
  const word* input = a.table + (m.live ? a.codes[m.row * a.code_stride] : 0) * (WIDTH / 2);
  float2 residual = m.warp ? float2{} : unpack(input[m.pair_of(1)]);
  word* mail = a.mail + m.row * GROUP_WORDS;
  for (int layer = 0; layer < LAYERS; ++layer, mail += spread(LAYER_WORDS)) {
    const float2 qkv = m.read<QKV_TILES>(input, layer ? spread(GROUP_WORDS) : GROUP_WORDS);
    if (m.live && m.warp < QKV_TILES) post(mail + spread(QKV + m.pair_of(QKV_TILES)), pack(qkv.x, qkv.y));
    m.add<MIXED_SLABS>(residual, mail + spread(MIXED), mail + spread(AFTER_ATTENTION));
    const float2 gate_and_up = m.read<UP_TILES>(mail + spread(AFTER_ATTENTION));
    const float gated = __fdividef(gate_and_up.x, 1 + __expf(-gate_and_up.x)) * gate_and_up.y;
    const word pair = pack(gated, __shfl_down_sync(~0u, gated, 1));
    if (m.live && m.warp < UP_TILES && m.lane % 2 == 0) post(mail + spread(GATED + m.pair_of(UP_TILES) / 2), pair);
    m.add<INNER_SLABS>(residual, mail + spread(GATED), mail + spread(AFTER_MLP));
    input = mail + spread(AFTER_MLP);
  }
  const float2 logits = m.read<HEAD_TILES>(input);
  if (m.live && m.warp < HEAD_TILES) a.logits[m.row * (VOCABULARY / 2) + m.pair_of(HEAD_TILES)] = logits;
}

// --- The warp that attends. A lane has four of a head's dimensions ---

__device__ float4 unpack(uint2 pairs) {
  const float2 first = unpack(pairs.x), second = unpack(pairs.y);
  return {first.x, first.y, second.x, second.y};
}

__device__ uint2 pack(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }
__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__device__ float4 rotated(float4 x, float4 gain, float4 own, float4 swapped) {
  float squares = dot(x, x);
  for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  const float scale = rsqrtf(squares / 128 + HEAD_EPS);
  auto turn = [&](float value, float own, float swapped) {
    return (value * own + __shfl_xor_sync(~0u, value, 16) * swapped) * scale;
  };
  return {turn(x.x * gain.x, own.x, swapped.x), turn(x.y * gain.y, own.y, swapped.y),
          turn(x.z * gain.z, own.z, swapped.z), turn(x.w * gain.w, own.w, swapped.w)};
}

// Sums each position's `parts` over the warp. Lanes 2p and 2p + 1 get position p's.
__device__ float transposed_sum(float (&parts)[PAGE]) {
#pragma unroll
  for (int half = PAGE / 2; half; half /= 2) {
    const bool upper = threadIdx.x & 2 * half;
#pragma unroll
    for (int p = 0; p < PAGE / 2; ++p)
      if (p < half)
        parts[p] = (upper ? parts[p + half] : parts[p]) + __shfl_xor_sync(~0u, upper ? parts[p] : parts[p + half], 2 * half);
  }
  return parts[0] + __shfl_xor_sync(~0u, parts[0], 1);
}

__device__ float warp_max(float value) {
  auto ordered = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  return __int_as_float(ordered(__reduce_max_sync(~0u, ordered(__float_as_int(value)))));
}

__device__ void attend(const Arguments& a) {
  constexpr int GROUP = HEADS / KV_HEADS;
  constexpr int VALUES = KV_HEADS * 32;  // from a position's keys to its values
  const int lane = threadIdx.x % 32;
  const int row = blockIdx.x / HEADS;
  const int head = blockIdx.x % HEADS;
  const int position = a.position;
  await_earlier_kernels();
  for (int at = blockIdx.x * 32 + lane; at < ROWS * ROW_WORDS / 4; at += BLOCKS * 32)
    a.next_mail[at] = {EMPTY, EMPTY, EMPTY, EMPTY};
  if (row >= a.rows) return;
  const float4 own = a.rope[lane], swapped = a.rope[32 + lane];
  word* mail = a.mail + row * GROUP_WORDS + spread(2 * lane);
  for (int layer = 0; layer < LAYERS; ++layer, mail += spread(LAYER_WORDS)) {
    uint2* cache = a.layers[layer].cache + row * PAGE * 2 * VALUES + head / GROUP * 32 + lane;
    const uint2 query_gain = a.layers[layer].gains[lane], key_gain = a.layers[layer].gains[32 + lane];
    uint2 keys[PAGE - 1] = {}, values[PAGE - 1] = {};
#pragma unroll
    for (int p = 0; p < PAGE - 1; ++p)
      if (p < position) {
        keys[p] = cache[p * 2 * VALUES];
        values[p] = cache[p * 2 * VALUES + VALUES];
      }
    uint2 query, key, value;
    int spins = 0;
    do {
      peek(query, mail + spread(QKV + head * HEAD_WORDS));
      peek(key, mail + spread(QKV + (HEADS + head / GROUP) * HEAD_WORDS));
      peek(value, mail + spread(QKV + (HEADS + KV_HEADS + head / GROUP) * HEAD_WORDS));
      spin(spins);
    } while (is_missing(query) || is_missing(key) || is_missing(value));
    __syncwarp();
    const float4 q = rotated(unpack(query), unpack(query_gain), own, swapped);
    key = pack(rotated(unpack(key), unpack(key_gain), own, swapped));
    float parts[PAGE];  // the new position takes the last place
#pragma unroll
    for (int p = 0; p < PAGE; ++p) parts[p] = dot(q, unpack(p < PAGE - 1 ? keys[p] : key));
    const float sum = transposed_sum(parts);
    const float score = lane / 2 < position || lane / 2 == PAGE - 1 ? sum * rsqrtf(128.f) : -1e30f;
    const float odds = __expf(score - warp_max(score));
    float4 mixed = {};
    float total = 0;
#pragma unroll
    for (int p = 0; p < PAGE; ++p) {
      const float weight = __shfl_sync(~0u, odds, 2 * p);
      const float4 v = unpack(p < PAGE - 1 ? values[p] : value);
      mixed = {mixed.x + weight * v.x, mixed.y + weight * v.y, mixed.z + weight * v.z, mixed.w + weight * v.w};
      total += weight;
    }
    const float scale = __fdividef(1, total);
    post(mail + spread(MIXED + head * HEAD_WORDS), pack(mixed.x * scale, mixed.y * scale));
    post(mail + spread(MIXED + head * HEAD_WORDS) + 1, pack(mixed.z * scale, mixed.w * scale));
    if (head % GROUP == 0) {
      cache[position * 2 * VALUES] = key;
      cache[position * 2 * VALUES + VALUES] = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + 2), 1) predictor_pass(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  Shared& s = *(Shared*)memory;
  if (threadIdx.x < SLOTS) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(&s.full[threadIdx.x])));
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&s.empty[threadIdx.x])), "n"(WARPS));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x < 32 * WARPS) multiply(a, s);
  else if (threadIdx.x < 32 * (WARPS + 1)) attend(a);
  else if (threadIdx.x % 32 < TILE) copy_weights(a, s);
}

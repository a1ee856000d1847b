/* Sums and optimizer updates over pieces of a flat float32 buffer (kernel.py).
 *
 * Every CPU must give the same bits, or the ranks' weights would part. So the build forbids fused
 * multiply-add, and sums go through a fixed number of lanes.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <xmmintrin.h>

#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 16, FLUSH_DENORMALS = 0x8040 };
enum { SGD, SGD_MOMENTUM, NAG, ADAM, ADAGRAD, RMSPROP, RMSPROP_CENTERED };

typedef struct {
    int64_t id, index, start, offset, length; /* start: in the buffer; offset: in the parameter */
} Piece;

typedef struct {
    int32_t kind;
    float scale, clip, decay1, decay2, epsilon, clip_weights;
} Rule;

INLINE float clamp(float value, float bound) {
    value = value > bound ? bound : value;
    return value < -bound ? -bound : value;
}

INLINE double square_sum(const float *values, int64_t length) {
    double lanes[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)values[i + lane] * values[i + lane];
    for (; i < length; i++) total += (double)values[i] * values[i];
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

/* total = the addends' sum, in their order; squares[id] = the piece's squared norm. */
FOR_EACH_CPU void add_up(const Piece *pieces, int64_t count, const float **addends, int64_t parties,
                         float *total, double *squares) {
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        float *sum = total + piece->start;
        const float *so_far = addends[0] + piece->start;
        for (int64_t party = 1; party < parties; party++) {
            const float *next = addends[party] + piece->start;
            for (int64_t i = 0; i < piece->length; i++) sum[i] = so_far[i] + next[i];
            so_far = sum;
        }
        if (so_far != sum) memcpy(sum, so_far, piece->length * sizeof(float));
        squares[piece->id] = square_sum(sum, piece->length);
    }
}

/* Where each optimizer clips and where it decays the weights follows MXNet, quirks included. */
INLINE void update_piece(Rule r, float lr, float wd, int64_t length, float *restrict w,
                         const float *restrict g, float *restrict a, float *restrict b,
                         float *restrict c) {
#define EACH for (int64_t i = 0; i < length; i++)
    switch (r.kind) {
    case SGD:
        EACH w[i] += -lr * wd * w[i] - lr * clamp(r.scale * g[i], r.clip);
        break;
    case SGD_MOMENTUM:
        EACH {
            a[i] = r.decay1 * a[i] - lr * wd * w[i] - lr * clamp(r.scale * g[i], r.clip);
            w[i] += a[i];
        }
        break;
    case NAG:
        EACH {
            float kept = r.decay1 * a[i];
            float d = clamp(r.scale * g[i], r.clip);
            w[i] = w[i] - kept + (r.decay1 + 1) * (kept - lr * (d + wd * w[i]));
            a[i] = kept - lr * (d + wd * w[i]); /* MXNet decays by the new weight here */
        }
        break;
    case ADAM:
        EACH {
            float d = clamp(r.scale * g[i] + wd * w[i], r.clip);
            a[i] = r.decay1 * a[i] + (1 - r.decay1) * d;
            b[i] = r.decay2 * b[i] + (1 - r.decay2) * d * d;
            w[i] -= lr * a[i] / (sqrtf(b[i]) + r.epsilon);
        }
        break;
    case ADAGRAD:
        EACH {
            float d = clamp(r.scale * g[i], r.clip);
            a[i] += d * d;
            w[i] -= lr * (d / sqrtf(a[i] + r.epsilon) + wd * w[i]);
        }
        break;
    case RMSPROP:
        EACH {
            float d = clamp(r.scale * g[i] + wd * w[i], r.clip);
            a[i] = (1 - r.decay1) * (d * d) + r.decay1 * a[i];
            w[i] = clamp(w[i] - lr * (d / sqrtf(a[i] + r.epsilon)), r.clip_weights);
        }
        break;
    case RMSPROP_CENTERED:
        EACH {
            float d = clamp(r.scale * g[i] + wd * w[i], r.clip);
            a[i] = (1 - r.decay1) * d * d + r.decay1 * a[i];
            b[i] = (1 - r.decay1) * d + r.decay1 * b[i];
            c[i] = r.decay2 * c[i] - lr * d / sqrtf(a[i] - b[i] * b[i] + r.epsilon);
            w[i] = clamp(w[i] + c[i], r.clip_weights);
        }
        break;
    }
}

/* weights, rates and decays go by parameter index. With `publish`, the new weights also take the
 * gradient's place, for the other ranks to collect. */
FOR_EACH_CPU void update(const Piece *pieces, int64_t count, const Rule *rule, float **weights,
                         const float *rates, const float *decays, float *gradient, float **states,
                         int64_t publish) {
    /* An unused weight's momentum decays into denormals, which are very slow on some CPUs. */
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_DENORMALS);
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        float *w = weights[piece->index] + piece->offset, *g = gradient + piece->start;
        update_piece(*rule, rates[piece->index], decays[piece->index], piece->length, w, g,
                     states[0] + piece->start, states[1] + piece->start, states[2] + piece->start);
        if (publish) memcpy(g, w, piece->length * sizeof(float));
    }
    _mm_setcsr(mode);
}

/* A sparse gradient: only these rows of the weight and of its states change. */
FOR_EACH_CPU void update_rows(const int64_t *ids, int64_t count, int64_t width, const Rule *rule,
                              float rate, float decay, float *weight, const float *gradient,
                              float **states) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_DENORMALS);
    for (int64_t row = 0; row < count; row++) {
        int64_t at = ids[row] * width;
        update_piece(*rule, rate, decay, width, weight + at, gradient + row * width, states[0] + at,
                     states[1] + at, states[2] + at);
    }
    _mm_setcsr(mode);
}

void collect(const Piece *pieces, int64_t count, const float *published, float **weights) {
    for (const Piece *piece = pieces; piece < pieces + count; piece++)
        memcpy(weights[piece->index] + piece->offset, published + piece->start,
               piece->length * sizeof(float));
}

int differs(const Piece *pieces, int64_t count, const float *published, float **weights) {
    for (const Piece *piece = pieces; piece < pieces + count; piece++)
        if (memcmp(weights[piece->index] + piece->offset, published + piece->start,
                   piece->length * sizeof(float)))
            return 1;
    return 0;
}

/* Loops over MXNet's C API. Like it, they return non-zero on failure. */

int call_each(int (*function)(void *, void *), void **handles, int64_t count, char *results,
              int64_t stride) {
    for (int64_t i = 0; i < count; i++)
        if (handles[i] && function(handles[i], results + i * stride)) return -1;
    return 0;
}

/* See REORDER in holds.py. */
void reorder_each(void (*reorder)(void *), void ***handles, int64_t count) {
    for (int64_t i = 0; reorder && i < count; i++) reorder(*handles[i]);
}

typedef struct {
    void *handle, *place;
    size_t size;
} Route;

int copy_arrays(int (*wait)(void *), int (*find)(void *, void **), const Route *routes,
                int64_t count) {
    /* Backward writes the last one last, so in this order only one wait has to sleep. */
    for (const Route *route = routes + count; route-- > routes;) {
        void *values;
        if ((wait && wait(route->handle)) || find(route->handle, &values)) return -1;
        memcpy(route->place, values, route->size);
    }
    return 0;
}

/* An operation for MXNet's engine, whose threads should not have to enter Python. */
void do_nothing(void *context, void *argument) {}

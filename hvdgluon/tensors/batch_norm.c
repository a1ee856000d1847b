/* See batch_norm.h. Every CPU and any number of threads give the same bits. */
#include "batch_norm.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 16, WIDTH = 8, HALVES = LANES / WIDTH };
enum { SHORT_RUN = 1024 }; /* float32 sums of a short run are accurate enough */
enum { NEAR_DEVIATIONS = 4 };
enum { VALUES_WORTH_THREADS = 1 << 15 };
static const double SPIN_SECONDS = 0.005, SECONDS_BEFORE_PYTHON_WAITS = 0.1;

/* Meeting the other ranks */

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int take_post(const Meeting *meeting, sem_t *own) {
    double spin_until = now(CLOCK_MONOTONIC) + SPIN_SECONDS;
    while (meeting->spins && now(CLOCK_MONOTONIC) < spin_until) {
        if (!sem_trywait(own)) return 1;
        sched_yield();
    }
    double end = now(CLOCK_REALTIME) + SECONDS_BEFORE_PYTHON_WAITS;
    struct timespec deadline = {end, 1e9 * (end - floor(end))};
    return !sem_timedwait(own, &deadline);
}

int meets_directly(const Meeting *meeting) {
    return meeting->is_direct && !*meeting->background_jobs;
}

/* SharedMemoryGroup.exchange, for ranks that are all in this layer. Python takes over in any other
 * case, and in a long wait. Returns the number of ranks that took part. */
static int64_t sum_over_ranks(Meeting *meeting, int64_t layer, float *values, int64_t count,
                              int64_t ranks_in_forward) {
    int64_t rank = meeting->rank, size = meeting->size, length = meeting->page_length;
    if (!meets_directly(meeting) || count > length)
        return meeting->sum(layer, values, count, ranks_in_forward, NOT_POSTED);

    Line *own = meeting->lines + rank;
    Header *headers = meeting->headers + own->barriers % 2 * size;
    float *pages = meeting->pages + own->barriers % 2 * size * length;
    Header header = meeting->header;
    header.subject = layer, header.detail = count, header.row_count = ranks_in_forward;
    headers[rank] = header;
    memcpy(pages + rank * length, values, count * sizeof(float));
    own->barriers++;
    for (int64_t other = 0; other < size; other++)
        if (other != rank) sem_post(&meeting->lines[other].semaphore);
    int64_t missing = size - 1;
    while (missing && take_post(meeting, &own->semaphore)) missing--;

    int is_usual = !missing && (!ranks_in_forward || ranks_in_forward == size);
    for (int64_t other = 0; is_usual && other < size; other++)
        is_usual = !memcmp(headers + other, &header, sizeof header);
    if (!is_usual) return meeting->sum(layer, values, count, ranks_in_forward, missing);
    memcpy(values, pages, count * sizeof(float));
    for (int64_t other = 1; other < size; other++)
        for (int64_t i = 0; i < count; i++) values[i] += pages[other * length + i];
    meeting->all_took_part[layer % LAYER_MARKS] = 1;
    return size;
}

/* Passes over the arrays. Each lane meets one channel. */

typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef union {
    Floats half[HALVES];
    float lane[LANES];
} Lanes;

INLINE Lanes by_lane(const float *of_group, int64_t block) {
    Lanes values;
    for (int lane = 0; lane < LANES; lane++) values.lane[lane] = of_group[lane & (block - 1)];
    return values;
}

INLINE int64_t count_of(const Shape *shape) { return shape->outer * shape->inner; }
INLINE int64_t channels_of(const Shape *shape) { return shape->groups * shape->block; }

INLINE int is_large(const Shape *shape) {
    return count_of(shape) * channels_of(shape) > VALUES_WORTH_THREADS;
}

FOR_EACH_CPU static void sum_group(const Shape *shape, const float *a, const float *a0,
                                   const float *b, const float *b0, double *firsts,
                                   double *products) {
    int64_t block = shape->block, length = shape->inner * block, stride = shape->groups * length;
    Lanes a0s = by_lane(a0, block), b0s = by_lane(b0, block);
    double first_lanes[LANES] = {0}, product_lanes[LANES] = {0};
    for (int64_t row = 0; row < shape->outer; row++, a += stride, b += stride) {
        int64_t i = 0;
        while (i + LANES <= length) {
            Lanes first = {0}, product = {0};
            int64_t stop = i + SHORT_RUN < length ? i + SHORT_RUN : length;
            for (; i + LANES <= stop; i += LANES)
                for (int h = 0; h < HALVES; h++) {
                    Floats left = ((const Floats *)(a + i))[h] - a0s.half[h];
                    first.half[h] += left;
                    product.half[h] += left * (((const Floats *)(b + i))[h] - b0s.half[h]);
                }
            for (int lane = 0; lane < LANES; lane++) {
                first_lanes[lane] += first.lane[lane];
                product_lanes[lane] += product.lane[lane];
            }
        }
        for (int lane = 0; i < length; i++, lane++) {
            float left = a[i] - a0s.lane[lane];
            first_lanes[lane] += left;
            product_lanes[lane] += left * (b[i] - b0s.lane[lane]);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        firsts[lane & (block - 1)] += first_lanes[lane];
        products[lane & (block - 1)] += product_lanes[lane];
    }
}

/* Two rows: the sums of a - a0, and of (a - a0) * (b - b0). */
static void sum_channels(const Shape *shape, const float *a, const float *a0, const float *b,
                         const float *b0, double *sums) {
    int64_t channels = channels_of(shape);
    memset(sums, 0, 2 * channels * sizeof(double));
#pragma omp parallel for if (is_large(shape))
    for (int64_t group = 0; group < shape->groups; group++) {
        int64_t c = group * shape->block, at = c * shape->inner;
        sum_group(shape, a + at, a0 + c, b + at, b0 + c, sums + c, sums + channels + c);
    }
}

FOR_EACH_CPU static void affine_group(const Shape *shape, float *out, int64_t adds, const float *a,
                                      const float *b, const float *terms) {
    int64_t block = shape->block, length = shape->inner * block, stride = shape->groups * length;
    int64_t channels = channels_of(shape);
    Lanes a0 = by_lane(terms, block), p = by_lane(terms + channels, block);
    Lanes q = by_lane(terms + 2 * channels, block), r = by_lane(terms + 3 * channels, block);
    for (int64_t row = 0; row < shape->outer; row++) {
        int64_t i = row * stride, stop = i + length;
        for (; i + LANES <= stop; i += LANES)
            for (int h = 0; h < HALVES; h++) {
                Floats value = (((const Floats *)(a + i))[h] - a0.half[h]) * p.half[h] + r.half[h];
                if (b) value += ((const Floats *)(b + i))[h] * q.half[h];
                if (adds) value += ((Floats *)(out + i))[h];
                ((Floats *)(out + i))[h] = value;
            }
        for (int lane = 0; i < stop; i++, lane++) {
            float value = (a[i] - a0.lane[lane]) * p.lane[lane] + r.lane[lane];
            value = b ? value + b[i] * q.lane[lane] : value;
            out[i] = adds ? out[i] + value : value;
        }
    }
}

/* (a - a0) * p + b * q + r, where `terms` has those four rows. `b` may be NULL. */
static void affine(const Shape *shape, const Output *out, const float *a, const float *b,
                   const float *terms) {
    if (!out->values) return;
#pragma omp parallel for if (is_large(shape))
    for (int64_t group = 0; group < shape->groups; group++) {
        int64_t c = group * shape->block, at = c * shape->inner;
        affine_group(shape, out->values + at, out->adds, a + at, b ? b + at : NULL, terms + c);
    }
}

/* The operator */

/* Sums around `centres`, and moves those to the means. Returns whether they were near enough: the
 * variance's rounding error grows with the square of that distance. */
static int group_moments(const Shape *shape, const float *x, float *centres, double *means,
                         double *variances) {
    double count = count_of(shape), firsts[LANES] = {0}, squares[LANES] = {0};
    sum_group(shape, x, centres, x, centres, firsts, squares);
    int is_accurate = 1;
    for (int64_t c = 0; c < shape->block; c++) {
        double offset = firsts[c] / count, variance = squares[c] / count - offset * offset;
        centres[c] = means[c] = centres[c] + offset;
        variances[c] = variance < 0 ? 0 : variance;
        is_accurate &= fabs(offset) <= NEAR_DEVIATIONS * sqrt(variances[c]);
    }
    return is_accurate;
}

/* A channel's first value is usually near its mean, and then one pass is enough. */
static void own_moments(const Shape *shape, const float *x, double *moments) {
    int64_t channels = channels_of(shape);
    memset(moments, 0, 2 * channels * sizeof(double));
    if (!count_of(shape)) return;
#pragma omp parallel for if (is_large(shape))
    for (int64_t group = 0; group < shape->groups; group++) {
        int64_t c = group * shape->block;
        const float *values = x + c * shape->inner;
        float centres[LANES];
        memcpy(centres, values, shape->block * sizeof(float));
        if (!group_moments(shape, values, centres, moments + c, moments + channels + c))
            group_moments(shape, values, centres, moments + c, moments + channels + c);
    }
}

/* Each rank fills its own row with its count, means and variances. Summing squares would lose the
 * variance beside a large mean. */
static void gather_moments(Meeting *meeting, Pass *pass, const Shape *shape) {
    int64_t channels = channels_of(shape), width = 1 + 2 * channels, size = meeting->size;
    float *rows = calloc(size * width, sizeof(float)), *own = rows + meeting->rank * width;
    own[0] = count_of(shape);
    for (int64_t i = 0; i < 2 * channels; i++) own[1 + i] = pass->moments[i];
    pass->ranks = sum_over_ranks(meeting, pass->layer, rows, size * width, 0);
    pass->count = 0;
    for (int64_t rank = 0; rank < size; rank++) pass->count += rows[rank * width];
    for (int64_t c = 0; c < channels; c++) {
        double mean = 0, variance = 0;
        for (float *row = rows; row < rows + size * width; row += width)
            mean += row[0] / pass->count * row[1 + c];
        for (float *row = rows; row < rows + size * width; row += width) {
            double distance = row[1 + c] - mean;
            variance += row[0] / pass->count * (row[1 + channels + c] + distance * distance);
        }
        pass->moments[c] = mean, pass->moments[channels + c] = variance;
    }
    free(rows);
}

void batch_norm_forward(Meeting *meeting, Pass *pass, const Shape *shape, const float *x,
                        float *gamma, const float *beta, float *const running[2], const Output *y) {
    int64_t channels = channels_of(shape);
    double *mean = pass->moments, *variance = mean + channels, *scale = variance + channels;
    if (pass->is_train) {
        own_moments(shape, x, pass->moments);
        gather_moments(meeting, pass, shape);
    } else if (meeting->choose_moments) {
        own_moments(shape, x, pass->moments);
        meeting->choose_moments(pass->moments, channels);
    } else {
        for (int64_t c = 0; c < channels; c++) mean[c] = running[0][c], variance[c] = running[1][c];
    }
    float *terms = calloc(4 * channels, sizeof(float));
    for (int64_t c = 0; c < channels; c++) {
        if (pass->is_train && pass->fix_gamma) gamma[c] = 1; /* as MXNet's operator does */
        terms[c] = mean[c] = (float)mean[c];
        scale[c] = 1 / sqrt(variance[c] + pass->eps) * (pass->fix_gamma ? 1 : gamma[c]);
        terms[channels + c] = scale[c];
        terms[3 * channels + c] = beta[c];
    }
    affine(shape, y, x, NULL, terms);
    free(terms);
}

static void update_running(const Pass *pass, int64_t channels, float *const running[2]) {
    for (int64_t i = 0; i < 2 * channels; i++)
        if (!isfinite(pass->moments[i])) return; /* or every rank's would be spoiled for good */
    for (int64_t i = 0; i < 2 * channels; i++) {
        float *value = running[i / channels] + i % channels;
        *value = pass->momentum * *value + (1 - pass->momentum) * pass->moments[i];
    }
}

INLINE void put(const Output *out, int64_t place, double value) {
    if (out->values) out->values[place] = value + (out->adds ? out->values[place] : 0);
}

void batch_norm_backward(Meeting *meeting, const Pass *pass, const Shape *shape, const float *x,
                         const float *dy, float *const running[2], const Output gradients[3]) {
    int64_t channels = channels_of(shape);
    const double *mean = pass->moments, *variance = mean + channels, *scale = variance + channels;
    double *own = malloc(2 * channels * sizeof(double));
    float *terms = calloc(6 * channels, sizeof(float)), *means = terms + 4 * channels;
    for (int64_t c = 0; c < channels; c++) terms[c] = mean[c];
    sum_channels(shape, dy, means, x, terms, own);
    if (pass->is_train) {
        for (int64_t i = 0; i < 2 * channels; i++) means[i] = own[i] / pass->count;
        sum_over_ranks(meeting, pass->layer, means, 2 * channels, pass->ranks);
        update_running(pass, channels, running);
    }
    for (int64_t c = 0; c < channels; c++) {
        double inverse_std = 1 / sqrt(variance[c] + pass->eps);
        terms[channels + c] = -scale[c] * inverse_std * inverse_std * means[channels + c];
        terms[2 * channels + c] = scale[c];
        terms[3 * channels + c] = -scale[c] * means[c];
        /* These stay this rank's own, because the trainer sums them. */
        put(gradients + 1, c, own[channels + c] * (pass->fix_gamma ? 0 : inverse_std));
        put(gradients + 2, c, own[c]);
    }
    affine(shape, gradients, x, dy, terms);
    free(own), free(terms);
}

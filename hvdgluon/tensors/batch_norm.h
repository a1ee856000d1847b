/* Batch norm over all ranks' batches, for float32 on a CPU. custom_op.cc hands it MXNet's arrays.
 * trainers/batch_norm/operator.py is the plain reference, and serves every other type and device. */
#include <semaphore.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As in comm/headers.py. */
typedef struct {
    char call[28];
    uint32_t subject, flags, fingerprint;
    double sample_count;
    uint64_t detail;
    uint32_t row_count, data_order;
} Header;

/* As in comm/host_group.py: one cache line for each rank. */
typedef struct {
    sem_t semaphore;
    int64_t unused[3], barriers;
} Line;

enum { LAYER_MARKS = 1 << 12, NOT_POSTED = -1 };

/* As in tensors/batch_norm.py, which explains the fields. */
typedef struct {
    int64_t rank, size, is_direct, spins, page_length, passes;
    const int64_t *background_jobs;
    Line *lines;
    Header *headers;
    float *pages;
    int64_t (*sum)(int64_t layer, float *values, int64_t count, int64_t ranks, int64_t missing);
    void (*choose_moments)(double *moments, int64_t channels);
    Header header;
    uint8_t all_took_part[LAYER_MARKS];
} Meeting;

/* An array has the shape (outer, groups, inner, block), and a channel is one place in one group's
 * blocks. `block` divides 16. */
typedef struct {
    int64_t outer, groups, inner, block;
} Shape;

/* What backward needs of forward. */
typedef struct {
    int64_t layer, fix_gamma, is_train, ranks;
    double eps, momentum, count;
    double *moments; /* three rows of one value a channel: mean, variance, and the scale of x */
} Pass;

typedef struct {
    float *values; /* NULL if nothing is asked for */
    int64_t adds;
} Output;

int meets_directly(const Meeting *meeting);

void batch_norm_forward(Meeting *meeting, Pass *pass, const Shape *shape, const float *x,
                        float *gamma, const float *beta, float *const running[2], const Output *y);

/* The gradients are those of x, gamma and beta. */
void batch_norm_backward(Meeting *meeting, const Pass *pass, const Shape *shape, const float *x,
                         const float *dy, float *const running[2], const Output gradients[3]);

#ifdef __cplusplus
}
#endif

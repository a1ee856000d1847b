// A wire between two TAP devices, which delays and loses the frames that leave the host.
// It stands in for netem, which many kernels lack.

#define _GNU_SOURCE
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { LONGEST_FRAME = 1 << 17, FRAMES_A_READ = 32, HOST = 0, HUB = 1, STOP = 2 };
static const size_t MOST_QUEUED_BYTES = 1 << 30;
static const double LONGEST_LATENESS = 0.0005, SHORTEST_SLEEP = 0.0002;

typedef struct Frame {
    struct Frame *next;
    double due;
    size_t length;
    char bytes[];
} Frame;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// A device that is down or full refuses a frame, which is then lost as on any network.
static void put(int device, const char *bytes, size_t length) {
    ssize_t written = write(device, bytes, length);
    (void)written;
}

// Returns once `stop` is readable or closed. The devices must not block.
void run_wire(int host, int hub, int stop, double latency, double jitter, double loss) {
    // Without these, a frame would also wait for the timer's slack and for the ranks' time slices.
    prctl(PR_SET_TIMERSLACK, 1);
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});

    struct pollfd sources[] = {{host, POLLIN}, {hub, POLLIN}, {stop, POLLIN}};
    unsigned short random_state[3] = {1, 2, (unsigned short)host};
    char buffer[LONGEST_FRAME];
    Frame *first = NULL, *last = NULL;
    size_t queued = 0;
    // A sleeping thread wakes late, by tenths of a millisecond in a virtual machine. That happens
    // when a frame comes in, when it is due and when its receiver wakes, and each shortens the wait.
    double lateness = 0;
    while (!sources[STOP].revents) {
        ssize_t length;
        for (int n = 0; sources[HUB].revents && n < FRAMES_A_READ; n++) {
            if ((length = read(hub, buffer, sizeof buffer)) <= 0) break;
            put(host, buffer, length);
        }
        for (int n = 0; sources[HOST].revents && n < FRAMES_A_READ; n++) {
            if ((length = read(host, buffer, sizeof buffer)) <= 0) break;
            if (erand48(random_state) < loss || queued > MOST_QUEUED_BYTES) continue;
            Frame *frame = malloc(sizeof(Frame) + length);
            if (!frame) continue;
            frame->next = NULL;
            frame->due = now() + latency - 3 * lateness + jitter * (2 * erand48(random_state) - 1);
            frame->length = length;
            memcpy(frame->bytes, buffer, length);
            *(first ? &last->next : &first) = frame;
            last = frame;
            queued += length;
        }
        // No frame overtakes another, which TCP would take for a loss.
        while (first && first->due <= now()) {
            Frame *frame = first;
            first = frame->next;
            queued -= frame->length;
            put(hub, frame->bytes, frame->length);
            free(frame);
        }
        double wait = first ? fmax(0, first->due - now()) : 3600;
        struct timespec timeout = {(time_t)wait, (long)(fmod(wait, 1) * 1e9)};
        if (!ppoll(sources, 3, &timeout, NULL) && first && wait > SHORTEST_SLEEP) {
            lateness += (fmin(now() - first->due, LONGEST_LATENESS) - lateness) / 4;
        }
    }
    while (first) {
        Frame *frame = first;
        first = frame->next;
        free(frame);
    }
}

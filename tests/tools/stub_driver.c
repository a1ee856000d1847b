/* Stands in for NVIDIA's libcuda.so.1. It can describe GPUs, but runs nothing on them.

   STUB_GPUS lists compute capabilities, such as "80 90". STUB_INIT_ERROR makes cuInit fail. */
#include <stdio.h>
#include <stdlib.h>

enum { NO_DEVICE = 100, NOT_SUPPORTED = 801, CAPABILITY_MAJOR = 75 };

static int capability(int device) {
    char *rest = getenv("STUB_GPUS");
    int found = 0;
    for (int index = 0; rest && index <= device; index++) found = strtol(rest, &rest, 10);
    return found;
}

int cuInit(unsigned flags) {
    const char *error = getenv("STUB_INIT_ERROR");
    return error ? atoi(error) : capability(0) ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    for (*count = 0; capability(*count); ++*count) {}
    return 0;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stub sm_%d", capability(device));
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == CAPABILITY_MAJOR ? capability(device) / 10 : capability(device) % 10;
    return 0;
}

/* The CUDA build of libmxnet.so links to these. */
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuDevicePrimaryCtxRetain)
UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuGraphKernelNodeGetParams)
UNSUPPORTED(cuGraphNodeGetType)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuModuleUnload)

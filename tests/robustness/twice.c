// An ONNX Runtime custom-operator library with one operator: local.Twice, on eight floats. It crashes on a NaN.
// The wheel has no headers, so the few calls are found by their places in the OrtApi table, which never change.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

enum { CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, GET_INPUT = 90, GET_OUTPUT = 91 };
enum { API_VERSION = 8, FLOAT = 1, LENGTH = 8 };

static void *const *api;
#define ORT(place, ...) ((void *(*)(__VA_ARGS__))api[place])

static void compute(void *kernel, void *context) {
    const int64_t shape[] = {LENGTH};
    void *input, *output;
    float *x, *y;
    ORT(GET_INPUT, void *, size_t, void **)(context, 0, &input);
    ORT(GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(context, 0, shape, 1, &output);
    ORT(TENSOR_DATA, void *, float **)(input, &x);
    ORT(TENSOR_DATA, void *, float **)(output, &y);
    for (int i = 0; i < LENGTH; i++) {
        if (isnan(x[i])) abort();
        y[i] = 2 * x[i];
    }
}

static void *create(void *op, void *ort, void *info) { return op; }
static void destroy(void *kernel) {}
static const char *name(void *op) { return "Twice"; }
static const char *provider(void *op) { return NULL; }
static int type(void *op, size_t index) { return FLOAT; }
static int required(void *op, size_t index) { return 0; }
static size_t one(void *op) { return 1; }

// An OrtCustomOp. The fields of later versions stay null.
static struct {
    uint32_t version;
    void *fields[32];
} twice = {API_VERSION, {create, name, provider, type, one, type, one, compute, destroy, required, required}};

void *RegisterCustomOps(void *options, void *const *(*const *get_api)(uint32_t)) {
    void *domain;
    api = (*get_api)(API_VERSION);
    ORT(CREATE_DOMAIN, const char *, void **)("local", &domain);
    ORT(DOMAIN_ADD, void *, void *)(domain, &twice);
    return ORT(ADD_DOMAIN, void *, void *)(options, domain);
}

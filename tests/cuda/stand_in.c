/* Stands in for CUDA, cuBLAS and cuDNN, so that the real onnxruntime-gpu runs with no card.

   Kernels do nothing, and all results are zeros. Each call that costs time on a card is a line in
   the file that STAND_IN_LOG names. STAND_IN_CAPABILITY is the card's, by default 90.
   The functions that aren't here only succeed; stand_in.py writes those. A function leaves out the
   trailing parameters that it doesn't read. */

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, BAD_CONFIGURATION = 9, NO_KERNEL_IMAGE = 209, FORBIDDEN_IN_CAPTURE = 900 };

void note(const char *format, ...) {
    char line[200];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    const char *path = getenv("STAND_IN_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s\n", line);
        fclose(log);
    }
}

void *new_handle(void) { return calloc(1, 256); }

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

/* The card */

static int capability(void) { return setting("STAND_IN_CAPABILITY", 90); }

int cudaGetDeviceCount(int *count) { *count = 1; return SUCCESS; }
int cudaGetDevice(int *number) { *number = 0; return SUCCESS; }
int cudaDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 80UL << 30; return SUCCESS; }

/* An H100's figures: where each is in CUDA 13's cudaDeviceProp, and its cudaDeviceAttr. */
static const struct { int offset, attribute, value; } FIGURES[] = {
    {296, 8, 49152},     /* sharedMemPerBlock */
    {304, 12, 65536},    /* regsPerBlock */
    {308, 10, 32},       /* warpSize */
    {320, 1, 1024},      /* maxThreadsPerBlock */
    {324, 2, 1024},      {328, 3, 1024},  {332, 4, 64},    /* maxThreadsDim */
    {336, 5, INT32_MAX}, {340, 6, 65535}, {344, 7, 65535}, /* maxGridSize */
    {384, 16, 132},      /* multiProcessorCount */
    {604, 39, 2048},     /* maxThreadsPerMultiProcessor */
    {624, 81, 233472},   /* sharedMemPerMultiprocessor */
    {632, 82, 65536},    /* regsPerMultiprocessor */
    {672, 97, 232448},   /* sharedMemPerBlockOptin */
    {688, 106, 32},      /* maxBlocksPerMultiProcessor */
};
enum { NUM_FIGURES = sizeof FIGURES / sizeof *FIGURES, MAJOR = 75, MINOR = 76 };

int cudaDeviceGetAttribute(int *value, int attribute) {
    *value = attribute == MAJOR ? capability() / 10 : attribute == MINOR ? capability() % 10 : 1;
    for (int i = 0; i < NUM_FIGURES; i++)
        if (FIGURES[i].attribute == attribute) *value = FIGURES[i].value;
    return SUCCESS;
}

int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 1008);
    strcpy(properties, "Stand-in");
    *(size_t *)(properties + 288) = 80UL << 30; /* totalGlobalMem */
    cudaDeviceGetAttribute((int *)(properties + 360), MAJOR);
    cudaDeviceGetAttribute((int *)(properties + 364), MINOR);
    for (int i = 0; i < NUM_FIGURES; i++) *(int *)(properties + FIGURES[i].offset) = FIGURES[i].value;
    return SUCCESS;
}

/* Errors */

static __thread int last_error;

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = SUCCESS; return error; }
const char *cudaGetErrorString(int error) { return "an error of the stand-in"; }
const char *cudaGetErrorName(int error) {
    return error == NO_KERNEL_IMAGE        ? "cudaErrorNoKernelImageForDevice"
           : error == FORBIDDEN_IN_CAPTURE ? "cudaErrorStreamCaptureUnsupported"
                                           : "cudaErrorInvalidConfiguration";
}

/* Capturing. In CUDA's global mode, some calls are errors on every thread until it ends. */

static void *volatile captured_stream;

/* A captured upload keeps the host's address, and each replay reads what is there by then. */
typedef struct upload { const void *address; size_t size; struct upload *next; char bytes[]; } upload;
static upload *captured_uploads;

static int unless_capturing(const char *call) {
    if (!captured_stream) return SUCCESS;
    note("forbidden %s", call);
    return FORBIDDEN_IN_CAPTURE;
}

int cudaStreamBeginCapture(void *stream) {
    int error = unless_capturing("capture");
    note("capture");
    captured_stream = stream, captured_uploads = NULL;
    usleep(1000 * setting("STAND_IN_CAPTURE_MS", 0)); /* Time for other threads to run into it. */
    return error;
}
int cudaStreamEndCapture(void *stream, upload ***graph) {
    *(*graph = new_handle()) = captured_uploads;
    captured_stream = NULL;
    return SUCCESS;
}
int cudaStreamIsCapturing(void *stream, int *status) {
    *status = stream && stream == captured_stream;
    return SUCCESS;
}
int cudaGraphInstantiate(void **executable, void *graph) { *executable = graph; return SUCCESS; }
int cudaGraphLaunch(upload **graph) {
    note("replay");
    for (upload *kept = *graph; kept; kept = kept->next)
        if (memcmp(kept->address, kept->bytes, kept->size)) note("stale %zu", kept->size);
    return SUCCESS;
}

/* Waiting */

int cudaDeviceSynchronize(void) { note("wait device"); return unless_capturing("device wait"); }
int cudaEventSynchronize(void) { note("wait event"); return SUCCESS; }
int cudaStreamSynchronize(void *stream) {
    note("wait stream");
    return stream && stream != captured_stream ? SUCCESS : unless_capturing("stream wait");
}
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    function(argument);
    return SUCCESS;
}

/* Memory. A device's address has a bit set that makes the host crash if it reads there. */

#define DEVICE_BIT (1UL << 62)

static void *on_host(const void *address) { return (void *)((uintptr_t)address & ~DEVICE_BIT); }
static int is_device(const void *address) { return on_host(address) != address; }

static int allocate(void **address, size_t size, uintptr_t mark) {
    char *block = calloc(1, size + 512); /* It is aligned to 256, with its start kept just before. */
    void **aligned = (void **)(((uintptr_t)block + 512) & ~255UL);
    aligned[-1] = block;
    *address = (void *)((uintptr_t)aligned | mark);
    note("allocate %zu", size);
    return unless_capturing("allocation");
}
int cudaMalloc(void **address, size_t size) { return allocate(address, size, DEVICE_BIT); }
int cudaMallocHost(void **address, size_t size) { return allocate(address, size, 0); }
int cudaHostAlloc(void **address, size_t size) { return allocate(address, size, 0); }
int cudaFree(void *address) {
    if (!address) return SUCCESS;
    free(((void **)on_host(address))[-1]);
    note("free");
    return unless_capturing("free");
}
int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    if (stream && stream == captured_stream && !is_device(from)) {
        upload *kept = malloc(sizeof *kept + size);
        *kept = (upload){from, size, captured_uploads};
        memcpy((captured_uploads = kept)->bytes, from, size);
    }
    note("%s %zu", !is_device(to) ? "download" : is_device(from) ? "move" : "upload", size);
    memmove(on_host(to), on_host(from), size);
    if (!is_device(to)) memset(to, 0, size); /* No kernel wrote there, so it would be leftovers. */
    return SUCCESS;
}
int cudaMemcpy(void *to, const void *from, size_t size) {
    cudaMemcpyAsync(to, from, size, 0, NULL);
    note("wait copy");
    return unless_capturing("blocking copy");
}
int cudaMemsetAsync(void *address, int byte, size_t size) {
    memset(on_host(address), byte, size);
    note("launch memset");
    return SUCCESS;
}
int cudaMemset(void *address, int byte, size_t size) { return cudaMemsetAsync(address, byte, size); }

/* Kernels */

typedef struct { unsigned x, y, z; } dim3;
static __thread struct { dim3 grid, block; size_t shared; void *stream; } pending;

void *__cudaRegisterFatBinary(void) { return new_handle(); }
int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return SUCCESS; }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    pending = (typeof(pending)){grid, block, shared, stream};
    return SUCCESS;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
    return SUCCESS;
}

int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block) {
    static const int IN_THE_WHEEL[] = {75, 80, 86, 89, 90, 120}; /* As cuobjdump lists them. */
    int has_code = 0, threads = block.x * block.y * block.z;
    for (int i = 0; i < 6; i++) has_code |= IN_THE_WHEEL[i] == capability();
    note("launch kernel");
    if (!has_code) return last_error = NO_KERNEL_IMAGE;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024)
        return last_error = BAD_CONFIGURATION;
    return SUCCESS;
}
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block) {
    return cudaLaunchKernel(kernel, grid, block);
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return SUCCESS; }
int cudaFuncGetAttributes(int *attributes) {
    memset(attributes, 0, 144);
    attributes[6] = 1024;                         /* maxThreadsPerBlock */
    attributes[8] = attributes[9] = capability(); /* ptxVersion and binaryVersion */
    return SUCCESS;
}

/* cuBLAS */

int cublasGetMathMode(int *handle, int *mode) { *mode = *handle; return SUCCESS; }
int cublasSetMathMode(int *handle, int mode) {
    enum { TF32 = 3 };
    if ((*handle = mode) == TF32) note("tf32");
    return SUCCESS;
}

/* cuDNN */

enum { PLAN_DESCRIPTOR = 5, INT64 = 3, INT32 = 23, HEURISTIC_RESULTS = 202, CHOSEN_ENGINE = 300 };

size_t cudnnGetVersion(void) { return 92600; }
const char *cudnnGetErrorString(void) { return "an error of the stand-in"; }
void cudnnGetLastErrorString(char *message) { *message = 0; }

int cudnnBackendCreateDescriptor(int kind, int **descriptor) {
    *(*descriptor = new_handle()) = kind;
    return SUCCESS;
}
int cudnnBackendFinalize(int *descriptor) {
    if (*descriptor == PLAN_DESCRIPTOR) note("plan");
    return SUCCESS;
}
/* There is one engine for everything. Its numbers are all 0, and its lists are empty. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
    if (count) *count = name == HEURISTIC_RESULTS || name == CHOSEN_ENGINE || type == INT64;
    if (values && room && (type == INT64 || type == INT32)) memset(values, 0, type == INT64 ? 8 : 4);
    return SUCCESS;
}

int cudnnDropoutGetStatesSize(void *handle, size_t *size) { *size = 256; return SUCCESS; }
int cudnnGetReductionIndicesSize(void *handle, void *op, void *in, void *out, size_t *size) {
    *size = 0;
    return SUCCESS;
}
int cudnnGetReductionWorkspaceSize(void *handle, void *op, void *in, void *out, size_t *size) {
    *size = 0;
    return SUCCESS;
}
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *in, size_t *work, size_t *reserve) {
    *work = 256;
    if (reserve) *reserve = 0;
    return SUCCESS;
}
int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t size, void *weights, int gate,
                            void *matrix_descriptor, void **matrix, void *bias_descriptor, void **bias) {
    if (matrix) *matrix = weights;
    if (bias) *bias = weights;
    return SUCCESS;
}
int cudnnGetTensorNdDescriptor(void *descriptor, int room, int *type, int *rank, int *sizes, int *strides) {
    *type = 0, *rank = 3;
    for (int axis = 0; axis < room && axis < *rank; axis++) sizes[axis] = strides[axis] = 1;
    return SUCCESS;
}

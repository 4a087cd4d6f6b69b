// A test double of the parts of cuBLAS and cuRAND that candle needs to open a GPU and to multiply
// matrices of f32. The real libraries do not run on the driver double. It is compiled against their
// headers, and `build` makes each of their other functions fail.

#include <cublas_v2.h>
#include <cuda.h>
#include <curand.h>

struct cublasContext {
    CUfunction gemm;
    cudaStream_t stream;
};

namespace {

const char PTX[] =
#include "gemm.ptx.h"
    ;

struct Matrix { const void* at; long long row, column, batch; };

Matrix matrix(const void* at, cublasOperation_t operation, int leading, long long batch) {
    return operation == CUBLAS_OP_N ? Matrix{at, 1, leading, batch} : Matrix{at, leading, 1, batch};
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    CUmodule module;
    CUfunction gemm;
    if (cuModuleLoadData(&module, PTX) || cuModuleGetFunction(&gemm, module, "gemm")) {
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    *handle = new cublasContext{gemm, nullptr};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType type_a, int lda, long long step_a,
    const void* b, cudaDataType type_b, int ldb, long long step_b, const void* beta,
    void* c, cudaDataType type_c, int ldc, long long step_c, int count, cublasComputeType_t,
    cublasGemmAlgo_t
) {
    if (type_a != CUDA_R_32F || type_b != CUDA_R_32F || type_c != CUDA_R_32F) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (lda < (op_a == CUBLAS_OP_N ? m : k) || ldb < (op_b == CUBLAS_OP_N ? k : n) || ldc < m) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    Matrix left = matrix(a, op_a, lda, step_a), right = matrix(b, op_b, ldb, step_b);
    Matrix product = matrix(c, CUBLAS_OP_N, ldc, step_c);
    void* arguments[] = {&left, &right, &product, &m, &n, &k, &count, (void*)alpha, (void*)beta};
    const unsigned blocks = (long long)m * n * count / 64 + 1;
    const CUresult result = cuLaunchKernel(handle->gemm, blocks, 1, 1, 64, 1, 1, 0, handle->stream, arguments, 0);
    return result ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

// A generator can be made and set up, and draws nothing.
curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) {
    *generator = (curandGenerator_t) new char;
    return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandDestroyGenerator(curandGenerator_t generator) {
    delete (char*)generator;
    return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandSetStream(curandGenerator_t, cudaStream_t) { return CURAND_STATUS_SUCCESS; }

curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t, unsigned long long) {
    return CURAND_STATUS_SUCCESS;
}

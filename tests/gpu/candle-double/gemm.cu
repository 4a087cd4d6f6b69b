// c = alpha * a * b + beta * c, for each matrix of a batch. A thread makes one element.

// Steps are in elements: from row to row, from column to column, and from matrix to matrix.
struct Matrix { float* at; long long row, column, batch; };

extern "C" __global__ void gemm(Matrix a, Matrix b, Matrix c, int m, int n, int k, int count,
                                float alpha, float beta) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long i = thread % m, j = thread / m % n, batch = thread / m / n;
    if (batch >= count) return;
    const float *row = a.at + batch * a.batch + i * a.row, *column = b.at + batch * b.batch + j * b.column;
    float sum = 0;
    for (int step = 0; step < k; step++) sum += row[step * a.column] * column[step * b.row];
    float& out = c.at[batch * c.batch + i * c.row + j * c.column];
    out = beta == 0 ? alpha * sum : alpha * sum + beta * out;
}

/* The probabilities of classes, from those of each pair of them. This runs on the host. */
#include <math.h>

#include "onnx/ops/classical.h"

static double dot(const double *x, const double *y, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += x[i] * y[i];
    return sum;
}

/* The matrix q for which pᵀ·q·p is the sum over pairs of (r[j, i]·p[i] - r[i, j]·p[j])², where r[i, j] is the
 * chance that class i beats class j. */
static void write_disagreement(double *q, const float *chances, int64_t classes)
{
    memset(q, 0, (size_t)(classes * classes) * sizeof *q);
    for (int64_t i = 0; i < classes; i++) {
        for (int64_t j = i + 1; j < classes; j++) {
            double wins = *chances++, loses = 1 - wins;
            q[i * classes + i] += loses * loses;
            q[j * classes + j] += wins * wins;
            q[i * classes + j] = q[j * classes + i] = -wins * loses;
        }
    }
}

/* Minimises pᵀ·q·p over the p that sum to 1, a coordinate at a time: the second method of Wu, Lin and Weng,
 * "Probability estimates for multi-class classification by pairwise coupling" (2004). It stops as early as
 * LIBSVM does, since the exact minimum differs from that library's answer in the third digit. */
static void minimise(const double *q, int64_t classes, double *p, double *slopes)
{
    for (int64_t i = 0; i < classes; i++)
        p[i] = 1 / (double)classes;
    for (int sweep = 0; sweep < 100; sweep++) {
        for (int64_t i = 0; i < classes; i++)
            slopes[i] = dot(q + i * classes, p, classes);
        double level = dot(p, slopes, classes), total = 1;
        bool is_settled = true;
        for (int64_t i = 0; i < classes; i++)
            is_settled &= fabs(slopes[i] - level) < 0.005 / (double)classes;
        if (is_settled)
            return;
        for (int64_t i = 0; i < classes; i++) {
            double step = (dot(p, slopes, classes) / total - slopes[i]) / q[i * classes + i];
            p[i] += step;
            total += step;
            for (int64_t j = 0; j < classes; j++)
                slopes[j] += step * q[i * classes + j];
        }
        for (int64_t i = 0; i < classes; i++)
            p[i] /= total;
    }
}

static void couple_pairs(const tn_host_call *call)
{
    int64_t pairs = call->operands->shape[1], classes = call->result->shape[1];
    double *q = TN_NEW(call->arena, double, (classes * classes));
    double *p = TN_NEW(call->arena, double, classes), *slopes = TN_NEW(call->arena, double, classes);
    float *probabilities = call->result->data;
    for (int64_t row = 0; row < call->result->shape[0]; row++) {
        write_disagreement(q, (const float *)call->operands->data + row * pairs, classes);
        minimise(q, classes, p, slopes);
        for (int64_t i = 0; i < classes; i++)
            *probabilities++ = (float)p[i];
    }
}

tn_value tn_couple_pairs(tn_builder *b, tn_value chances, int64_t classes)
{
    tn_shape shape = {2, {chances->dims[0], tn_size_constant(b->sizes, classes)}};
    return tn_host(b, (tn_host_work){"couple_pairs", couple_pairs}, &chances, 1, TN_F32, &shape);
}

/* Computing a formula over weights (see passes/precompute.c) on the device, as a small plan of its own. */
#ifndef TN_DEVICE_FORMULA_H
#define TN_DEVICE_FORMULA_H

#include "device/device.h"

/* Writes its elements to `memory` on the device, and waits. `plan` is the one being prepared, whose graph has
 * the formula. */
tenon_status tn_compute_formula(tn_device *device, const tn_plan *plan, tn_value formula, void *memory,
                                tenon_error *error);

#endif

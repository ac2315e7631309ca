/* npy.h - one array of floats, as NumPy saves it:
 *
 *     magic, version, length   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 8), }   data
 */
#pragma once

#include "wire/array_view.h"

#define NPY_MAGIC "\x93NUMPY"

/* Fills in view, which starts as zeros, for the array in a .npy file. The view points into body.
 * Refuses a damaged header, a type other than float16, float32 or float64, and data whose size
 * disagrees with the shape. hint is appended to the message if the file is damaged. */
MUST_CHECK enum status npy_parse(const char *body, size_t size, const char *hint,
                                 struct array_view *view, struct error *err);

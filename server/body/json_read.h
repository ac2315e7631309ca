/* json_read.h - reads JSON's arrays of numbers, with the workers' help. jansson would take longer
 * to parse them than the experts take to run, and ten times the memory. */
#pragma once

#include "base/json_cursor.h"
#include "server/body/request.h"

/* Reads a finite number, or evenly nested lists of them, into one of the request's inputs, as an
 * f32 array that the request owns. It first checks the size with request_check_size. With
 * check_width, every innermost list must be as long as a token. */
MUST_CHECK enum status read_numbers(struct json_cursor *cursor, struct request *request,
                                    struct array_view *input, bool check_width, struct error *err);

/* A walk over everything that the API offers, which the driver and the fuzzer share. */

#ifndef DESCRIBE_H
#define DESCRIBE_H

#include <stdio.h>

#include "modelfmt.h"

/* Prints a container as JSON, or only walks it if `output` is NULL. Where a call fails, its result
 * is {"error": MESSAGE}. The process aborts if the loader breaks a promise of its header.
 *
 * Each byte of a string becomes one character, and a payload is shown by its size and CRC-32.
 * `budget` bounds the values, list items and KiB of payload that a small file can ask for. */
void describe(FILE *output, const modelfmt_container *container, size_t budget);

#endif

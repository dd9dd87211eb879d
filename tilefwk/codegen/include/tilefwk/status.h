/* What the functions of a program compiled by tilefwk return. */
#ifndef TILEFWK_STATUS_H
#define TILEFWK_STATUS_H

#include <stdint.h>

enum {
    TW_OK = 0,
    TW_ERROR_SHAPE = 1,    /* Sizes do not fit together, or one is outside its declared range. */
    TW_ERROR_BOUNDS = 2,   /* An index is out of range. */
    TW_ERROR_CAPACITY = 3, /* A size is past a limit of the target. */
    TW_ERROR_ARGUMENT = 4, /* A pointer is null, the workspace is too small, or a file is not the exported one. */
    TW_ERROR_DEVICE = 5,   /* A call to the CANN runtime failed, or a kernel did. */
    TW_ERROR_HAZARD = 6    /* The emulator met a race, a hang or an instruction that a device would refuse. */
};

enum { TW_MAX_GUARD_VALUES = 32 };

typedef struct tw_error {
    int64_t guard; /* Which of the program's guards failed, or -1. */
    int64_t values[TW_MAX_GUARD_VALUES];
    char message[1024];
} tw_error;

#endif

/* Opens a container from a path. This is the only file that needs an OS. */

#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "container.h"

enum { MAX_HEADER_READS = 100 };

/* An editor may be writing the header, so a bad one counts only once two reads agree. */
static modelfmt_status read_header(int file, uint8_t header[MAX_HEADER_SIZE]) {
    uint8_t previous[MAX_HEADER_SIZE];
    for (int reads = 1;; reads++) {
        memset(header, 0, MAX_HEADER_SIZE);
        ssize_t size = pread(file, header, MAX_HEADER_SIZE, 0);
        if (size < 0) return MODELFMT_SYSTEM_ERROR;
        modelfmt_status status = mft_check_header(header, (size_t)size);
        if (status == MODELFMT_OK || reads == MAX_HEADER_READS) return status;
        if (reads > 1 && memcmp(header, previous, MAX_HEADER_SIZE) == 0) return status;
        memcpy(previous, header, MAX_HEADER_SIZE);
    }
}

static modelfmt_status map_and_open(modelfmt_container *container, int file,
                                    const modelfmt_options *options) {
    uint8_t header[MAX_HEADER_SIZE];
    modelfmt_status status = read_header(file, header);
    if (status != MODELFMT_OK) return status;

    /* An editor appends before it replaces the header, so the size is taken after the header. */
    off_t end = lseek(file, 0, SEEK_END);
    if (end < 0) return MODELFMT_SYSTEM_ERROR;
    size_t size = (size_t)end;
    if (size != (uint64_t)end) return MODELFMT_TOO_LARGE;
    void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) return MODELFMT_SYSTEM_ERROR;

    status = mft_open(container, header, data, size, options);
    if (status == MODELFMT_OK)
        container->mapped_size_ = size;
    else
        munmap(data, size);
    return status;
}

modelfmt_status modelfmt_open_path(modelfmt_container *container, const char *path,
                                   const modelfmt_options *options) {
    memset(container, 0, sizeof *container);
    /* Without O_NONBLOCK, a named pipe would wait for a writer before it is refused. */
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return MODELFMT_SYSTEM_ERROR;
    modelfmt_status status = map_and_open(container, file, options);
    int cause = errno;
    close(file);
    errno = cause;
    return status;
}

void modelfmt_close(modelfmt_container *container) {
    if (container->mapped_size_ > 0) munmap((void *)container->data_, container->mapped_size_);
    memset(container, 0, sizeof *container);
}

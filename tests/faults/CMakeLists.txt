# The linker sends the library's calls of these functions to injection.c and gpu.c.
set(wrapped posix_memalign tn_free newlocale freelocale pthread_create pthread_join open close fopen fclose
    opendir closedir mmap munmap fstat stat access realpath mkdir write fsync linkat rename unlink unlinkat dlsym)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)

add_executable(faults main.c calls.c scenarios.c injection.c gpu.c ../fuzz/feed.c)
target_link_options(faults PRIVATE ${wrapped})
target_compile_options(faults PRIVATE -Wno-missing-prototypes)
target_link_libraries(faults PRIVATE tenon_static Threads::Threads m ${CMAKE_DL_LIBS})

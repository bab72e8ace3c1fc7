# The example links to the shared library, so it can use nothing but the public API.

add_executable(llama_loss llama_loss.c)
target_link_libraries(llama_loss PRIVATE tenon m)
add_test(NAME example COMMAND llama_loss WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/llama_loss)

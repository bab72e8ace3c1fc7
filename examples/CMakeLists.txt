# The examples link to the shared library, so they can use nothing but the public API.

add_executable(llama_loss llama_loss.c)
target_link_libraries(llama_loss PRIVATE tenon m)
add_test(NAME example COMMAND llama_loss WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/llama_loss)

add_executable(train_llama train_llama.c)
target_link_libraries(train_llama PRIVATE tenon m)

# This one links to ONNX Runtime, which the build does not have, so it is only compiled.
if(TENON_ONNXRUNTIME_HEADERS)
  add_library(provider_example OBJECT provider.c)
  target_include_directories(provider_example SYSTEM PRIVATE ${TENON_ONNXRUNTIME_HEADERS})
endif()

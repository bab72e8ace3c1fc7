# Each test_*.c is one cmocka program, linked statically so that it can reach the library's insides.

find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)
find_library(CMOCKA_LIBRARY cmocka REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE TENON_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE tenon_static ${CMOCKA_LIBRARY} Threads::Threads m)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Only these two see NVIDIA's headers, and are empty without them. A Python test loads the mock.
add_library(mock_cudnn SHARED mock_cudnn.c)
set_target_properties(mock_cudnn PROPERTIES OUTPUT_NAME cudnn SOVERSION 9 LIBRARY_OUTPUT_DIRECTORY mock)
target_link_libraries(mock_cudnn PRIVATE ${CMAKE_DL_LIBS})
find_path(CUDA_HEADERS cublasLt.h HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
          PATH_SUFFIXES include)
if(CUDA_HEADERS)
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE ${CUDA_HEADERS})
  target_include_directories(mock_cudnn SYSTEM PRIVATE ${CUDA_HEADERS})
endif()

# A Python test links this one to ONNX Runtime.
if(TENON_ONNXRUNTIME_HEADERS)
  add_library(provider_loads OBJECT provider_loads.c)
  target_include_directories(provider_loads SYSTEM PRIVATE ${TENON_ONNXRUNTIME_HEADERS})
endif()

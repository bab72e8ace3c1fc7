# The execution provider for ONNX Runtime. It links against nothing of ONNX Runtime's, and needs only its headers.

set(TENON_ONNXRUNTIME "$ENV{TENON_ONNXRUNTIME}" CACHE PATH
    "A folder with ONNX Runtime's headers, or with an install of it; OFF builds no provider")
option(TENON_DOWNLOAD_ONNXRUNTIME "Download those headers if none are found" OFF)
set(TENON_DOWNLOADS ${PROJECT_BINARY_DIR} CACHE PATH "Where downloads are kept")

# Sets `result` to the folder that holds headers of version 1.24 or later, or to nothing.
function(find_onnxruntime_headers result)
  find_path(found onnxruntime_ep_c_api.h ${ARGN}
            PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session
                          onnxruntime onnxruntime/core/session)
  set(folder ${found})
  unset(found CACHE)
  set(${result} "" PARENT_SCOPE)
  if(folder)
    file(STRINGS ${folder}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION ")
    string(REGEX MATCH "[0-9]+" version "${version}")
    if(version GREATER_EQUAL 24)
      set(${result} ${folder} PARENT_SCOPE)
    endif()
  endif()
endfunction()

# The headers are the same for every processor. A conda package is a zip file of tar files.
function(download_onnxruntime_headers folder)
  set(package onnxruntime-cpp-1.24.2-hc421db2_0_cpu)
  set(checksum b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c)
  set(trust "")
  if(EXISTS "$ENV{SSL_CERT_FILE}")
    set(trust TLS_CAINFO $ENV{SSL_CERT_FILE})
  endif()
  message(STATUS "Downloading ONNX Runtime's headers from conda-forge")
  file(DOWNLOAD https://conda.anaconda.org/conda-forge/linux-64/${package}.conda ${folder}/download/package.zip
       INACTIVITY_TIMEOUT 20 TIMEOUT 300 TLS_VERIFY ON ${trust})
  file(SHA256 ${folder}/download/package.zip downloaded)
  if(downloaded STREQUAL checksum)
    execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf package.zip WORKING_DIRECTORY ${folder}/download)
    execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf download/pkg-${package}.tar.zst include
                    WORKING_DIRECTORY ${folder})
  endif()
  file(REMOVE_RECURSE ${folder}/download)
endfunction()

set(onnxruntime_headers "")
if(TENON_ONNXRUNTIME)
  find_onnxruntime_headers(onnxruntime_headers PATHS ${TENON_ONNXRUNTIME} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
  if(NOT onnxruntime_headers)
    message(FATAL_ERROR "TENON_ONNXRUNTIME is ${TENON_ONNXRUNTIME}, which has no headers of ONNX Runtime 1.24 or later")
  endif()
elseif(TENON_ONNXRUNTIME STREQUAL "")
  # Builds that share their downloads may be configured at the same time.
  file(LOCK ${TENON_DOWNLOADS}/downloads.lock GUARD FILE)
  find_onnxruntime_headers(onnxruntime_headers PATHS ${TENON_DOWNLOADS}/onnxruntime $ENV{CONDA_PREFIX})
  if(NOT onnxruntime_headers AND TENON_DOWNLOAD_ONNXRUNTIME)
    download_onnxruntime_headers(${TENON_DOWNLOADS}/onnxruntime)
    find_onnxruntime_headers(onnxruntime_headers PATHS ${TENON_DOWNLOADS}/onnxruntime NO_DEFAULT_PATH)
  endif()
endif()
set(TENON_ONNXRUNTIME_HEADERS "${onnxruntime_headers}" CACHE INTERNAL "")
if(NOT onnxruntime_headers)
  message(STATUS "ONNX Runtime's headers were not found, so its provider is not built; see docs/onnxruntime.md")
  return()
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS src/ort/*.c)
add_library(tenon_provider MODULE ${provider_sources})
target_include_directories(tenon_provider SYSTEM PRIVATE ${onnxruntime_headers})
target_link_libraries(tenon_provider PRIVATE tenon_static Threads::Threads)
# Exporting only the two entry points keeps it apart from any other copy of Tenon in the process.
target_link_options(tenon_provider PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
set_target_properties(tenon_provider PROPERTIES OUTPUT_NAME onnxruntime_providers_tenon)
if(TENON_PYTHON)
  set_target_properties(tenon_provider PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_folder})
  add_dependencies(tenon_python tenon_provider)
endif()

cmake_minimum_required(VERSION 3.18)

file(STRINGS include/tenon/tenon.h version_line REGEX "define TENON_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tenon VERSION ${version} LANGUAGES C)

option(TENON_TESTS "Build the C tests (needs cmocka)" OFF)
option(TENON_PYTHON "Build the Python extension" OFF)
option(TENON_WERROR "Treat warnings as errors" OFF)
set(TENON_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
include(GNUInstallDirs)

# Contraction is off so that a formula rounds the same way on every instruction set; kernels that want a
# fused multiply-add ask for one.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno -fno-trapping-math)
add_compile_definitions(_GNU_SOURCE)
include_directories(include src ${PROJECT_BINARY_DIR}/generated)
if(TENON_WERROR)
  add_compile_options(-Werror)
endif()
if(TENON_SANITIZE)
  add_compile_options(-fsanitize=${TENON_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TENON_SANITIZE})
endif()

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|ort|device/cpu/(isa|dots))/[^/]*$")
add_library(tenon_objects OBJECT ${library_sources})
# Only the instruction-set code below gains from -O3.
target_compile_options(tenon_objects PRIVATE $<$<CONFIG:Release>:-O2>)
set(objects $<TARGET_OBJECTS:tenon_objects>)
include(cmake/instruction_sets.cmake)
include(cmake/embed.cmake)

add_library(tenon SHARED ${objects})
add_library(tenon_static STATIC ${objects})
set_target_properties(tenon PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(tenon_static PROPERTIES OUTPUT_NAME tenon)
foreach(library tenon tenon_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
  add_library(tenon::${library} ALIAS ${library})
endforeach()

include(cmake/clients.cmake)
include(cmake/provider.cmake)
include(cmake/install.cmake)

if(TENON_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
add_subdirectory(examples)

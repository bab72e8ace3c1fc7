# Turns files into the initializers of C strings, so that the library carries the kernels that NVRTC compiles at
# run time, and the page of a report. The build runs this same file as a script to make each one.

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ "${input}" digits HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," characters "${digits}")
  string(REPLACE "'\\x0a'," "'\\n',\n" characters "${characters}")
  file(WRITE "${output}" "${characters}0\n")
  return()
endif()

function(embed source folder name)
  set(output "${PROJECT_BINARY_DIR}/generated/${folder}/${name}.inc")
  add_custom_command(OUTPUT "${output}"
                     COMMAND "${CMAKE_COMMAND}" "-Dinput=${source}" "-Doutput=${output}"
                             -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
                     DEPENDS "${source}" "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
                     COMMENT "Embedding ${name}"
                     VERBATIM)
  target_sources(tenon_objects PRIVATE "${output}")
endfunction()

embed("${PROJECT_SOURCE_DIR}/src/explain/page.html" explain page.html)

file(GLOB kernel_sources CONFIGURE_DEPENDS src/device/gpu/kernels/*.cu src/device/gpu/kernels/*.cuh)
foreach(source ${kernel_sources})
  get_filename_component(name "${source}" NAME)
  embed("${source}" kernels "${name}")
  string(APPEND header_names "\"${name}\",\n")
  string(APPEND header_texts "(const char[]){\n#include \"kernels/${name}.inc\"\n},\n")
endforeach()

file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/generated/kernels/headers.inc" CONTENT
     "static const char *const header_names[] = {\n${header_names}};
static const char *const header_texts[] = {\n${header_texts}};\n")

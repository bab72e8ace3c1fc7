# Compiles src/device/cpu/isa once for each instruction set, and src/device/cpu/dots for each of those and each
# extension of one. Adds the results to `objects`.

file(GLOB isa_sources CONFIGURE_DEPENDS src/device/cpu/isa/*.c)
file(GLOB dots_sources CONFIGURE_DEPENDS src/device/cpu/dots/*.c)

# A set that is its own base has all the routines. The flags are added to the base's.
macro(add_instruction_set name base)
  set(sources ${dots_sources})
  if(${name} STREQUAL ${base})
    list(APPEND sources ${isa_sources})
    set(flags_${name} ${ARGN})
  else()
    set(flags_${name} ${flags_${base}} ${ARGN})
  endif()
  string(TOUPPER ${base} upper)
  add_library(tenon_${name} OBJECT ${sources})
  target_compile_definitions(tenon_${name} PRIVATE TN_ISA=${base} TN_ISA_${upper} TN_DOTS=${name})
  # At -O2, GCC does not vectorise the block routines.
  target_compile_options(tenon_${name} PRIVATE ${flags_${name}} $<$<CONFIG:RelWithDebInfo>:-O3>)
  list(APPEND objects $<TARGET_OBJECTS:tenon_${name}>)
endmacro()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avxvnni avx2 -mavxvnni)
  add_instruction_set(avx512 avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx512vnni avx512 -mavx512vnni)
  add_instruction_set(avx512bf16 avx512 -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_instruction_set(neon neon) # every AArch64 processor has it
  add_instruction_set(neondot neon -march=armv8.2-a+dotprod)
endif()

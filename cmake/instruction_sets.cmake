# Compiles src/device/cpu/isa once for each instruction set, and adds the results to `objects`.

set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  list(APPEND instruction_sets neon)
endif()
set(flags_portable "")
set(flags_neon "") # every AArch64 processor has it
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)

file(GLOB isa_sources CONFIGURE_DEPENDS src/device/cpu/isa/*.c)
foreach(isa ${instruction_sets})
  string(TOUPPER ${isa} upper)
  add_library(tenon_${isa} OBJECT ${isa_sources})
  target_compile_definitions(tenon_${isa} PRIVATE TN_ISA=${isa} TN_ISA_${upper})
  # At -O2, GCC does not vectorise the block routines.
  target_compile_options(tenon_${isa} PRIVATE ${flags_${isa}} $<$<CONFIG:RelWithDebInfo>:-O3>)
  list(APPEND objects $<TARGET_OBJECTS:tenon_${isa}>)
endforeach()

# Each fuzz_*.c is one program: with libFuzzer if TENON_SANITIZE has fuzzer-no-link, and otherwise with a
# driver of our own, whose short round is a test of the sanitized build.

if(TENON_SANITIZE MATCHES fuzzer)
  add_library(fuzz_support OBJECT trial.c feed.c mutate.c libfuzzer.c)
  target_compile_options(fuzz_support PRIVATE -fno-sanitize=fuzzer-no-link)
  target_link_options(fuzz_support INTERFACE -fsanitize=fuzzer)
  # Counting the branches of inner loops would slow them tenfold, and teach the fuzzer little.
  foreach(isa ${instruction_sets})
    target_compile_options(tenon_${isa} PRIVATE -fno-sanitize=fuzzer-no-link)
  endforeach()
  # Clang takes minutes to optimise these files' unrolled tiles once every access is checked.
  set(isa_folder ${PROJECT_SOURCE_DIR}/src/device/cpu/isa)
  set_source_files_properties(${isa_folder}/multiply.c ${isa_folder}/depthwise.c ${isa_folder}/chain.c
                              DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES COMPILE_OPTIONS -O0)
else()
  add_library(fuzz_support OBJECT trial.c feed.c mutate.c driver.c)
endif()

foreach(target model tensor checkpoint)
  add_executable(fuzz_${target} fuzz_${target}.c)
  target_link_libraries(fuzz_${target} PRIVATE fuzz_support tenon_static m)
endforeach()

if(TENON_SANITIZE MATCHES address AND TENON_TESTS AND TENON_PYTHON)
  add_test(NAME fuzz_seeds COMMAND ${Python_EXECUTABLE} -m tests.fuzz.seeds ${CMAKE_CURRENT_BINARY_DIR}/seeds
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_test(NAME fuzz_model COMMAND fuzz_model seeds/model 1600)
  add_test(NAME fuzz_tensor COMMAND fuzz_tensor seeds/tensor 2400)
  add_test(NAME fuzz_checkpoint COMMAND fuzz_checkpoint seeds/checkpoint 240)
  set_tests_properties(fuzz_seeds PROPERTIES FIXTURES_SETUP seeds)
  set_tests_properties(fuzz_model fuzz_tensor fuzz_checkpoint PROPERTIES FIXTURES_REQUIRED seeds)
endif()

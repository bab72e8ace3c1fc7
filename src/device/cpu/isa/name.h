/* Every file in this folder is compiled once per instruction set, with TN_ISA set to its name, and with
 * that name defined in capitals, as in TN_ISA_NEON. Names with linkage carry the set as a suffix. */
#ifndef TN_DEVICE_CPU_ISA_NAME_H
#define TN_DEVICE_CPU_ISA_NAME_H

#define TN_PASTE_(name, isa) name##_##isa
#define TN_PASTE(name, isa) TN_PASTE_(name, isa)
#define TN_FOR_ISA(name) TN_PASTE(name, TN_ISA)

#endif

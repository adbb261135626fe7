# A multiboot kernel that keeps filling the 8 MiB from 16 MiB on with xorshift's noise.
    .long 0x1badb002, 0, -0x1badb002
    .globl _start
_start:
    mov $1, %eax
pass:
    mov $16 << 20, %edi
word:
    # So many rounds a word make it slow enough to move once it is throttled.
    mov $64, %ecx
round:
    .irp shift, "shl $13", "shr $17", "shl $5"
    mov %eax, %edx
    \shift, %edx
    xor %edx, %eax
    .endr
    loop round
    stosl
    cmp $24 << 20, %edi
    jb word
    jmp pass

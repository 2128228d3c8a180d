use super::{World, run};

/// Each holds one thing named `greeting`, which says where it came from.
const REPOSITORIES: &str = r#"
git init -q source
echo 'from git' >source/greeting
git -C source add greeting
git -C source -c user.name=test -c user.email=test@a.test commit -qm Greet
git clone -q --bare source greeting.git
git -C greeting.git update-server-info

mkdir -p package/DEBIAN package/usr/share apt
echo 'from apt' >package/usr/share/greeting
printf 'Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: test <test@a.test>\nDescription: Greets\n' \
    >package/DEBIAN/control
chmod -R u=rwX,go=rX package
dpkg-deb --build package apt/greeting.deb
{
    cat package/DEBIAN/control
    echo 'Filename: greeting.deb'
    echo "Size: $(stat -c %s apt/greeting.deb)"
    echo "SHA256: $(sha256sum <apt/greeting.deb | cut -d' ' -f1)"
} >apt/Packages

mkdir -p greeting-1.dist-info simple/greeting
echo 'print("from pip")' >greeting.py
printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1\n' >greeting-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >greeting-1.dist-info/WHEEL
touch greeting-1.dist-info/RECORD
wheel=greeting-1-py3-none-any.whl
python3 -m zipfile -c simple/greeting/$wheel greeting.py greeting-1.dist-info
echo "<!DOCTYPE html><a href='$wheel'>$wheel</a>" >simple/greeting/index.html
"#;

/// Puts a git repository at `/greeting.git`, an apt one at `/apt` and a pip index at `/simple`.
pub fn publish(world: &World) {
    run(&format!("cd '{}'{REPOSITORIES}", world.site.files.path().display()));
}
